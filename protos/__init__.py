"""The wire contract. `make protos` writes the stubs."""
