"""Channels, credentials and tracing, which the router uses too."""
