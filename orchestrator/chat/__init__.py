"""A conversation to a prompt, and a model's output to events."""
