"""`baton bench`: how fast is a server?"""
