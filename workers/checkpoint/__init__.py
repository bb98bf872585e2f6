"""Finding and reading a checkpoint, and writing tiny ones. Knows no engine."""
