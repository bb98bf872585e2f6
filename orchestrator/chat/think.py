"""The tags around a model's reasoning, which most families of models spell alike."""

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
THINK_TAGS = (THINK_OPEN, THINK_CLOSE)
THINK_PATTERN = "</?think>"
