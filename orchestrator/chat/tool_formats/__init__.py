"""The ways in which models write tool calls. Each is a folder here and a line in `registry.py`."""
