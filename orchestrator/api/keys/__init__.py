"""The API keys: who has which, and how much each may use."""
