"""`baton verify`: does a server answer under load as it does alone?"""
