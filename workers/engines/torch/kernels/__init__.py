"""Products and other operations that are written for one kind of hardware."""
