"""Moves a sequence's pages between workers. Knows neither Ray nor models."""
