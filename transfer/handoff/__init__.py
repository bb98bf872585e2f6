"""The drivers that run the protocol: leases, each peer's share, and the gRPC service."""
