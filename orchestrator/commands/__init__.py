"""One module for each `baton` command."""
