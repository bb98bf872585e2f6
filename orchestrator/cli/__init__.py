"""The `baton` command: one file for each of its commands."""
