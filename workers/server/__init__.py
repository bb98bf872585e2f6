"""The gRPC worker: a request's life, health and metrics."""
