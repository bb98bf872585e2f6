"""The built-in engine: paged, continuously batched inference in plain torch."""
