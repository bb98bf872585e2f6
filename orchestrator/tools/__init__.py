"""`baton bench`, `baton verify` and their HTTP client. They work against any server."""
