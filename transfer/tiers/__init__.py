"""Pages in host memory and on disk."""
