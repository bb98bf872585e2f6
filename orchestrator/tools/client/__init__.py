"""What `baton verify` and `baton bench` share: a client for any OpenAI-compatible server."""
