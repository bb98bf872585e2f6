"""What one caller's costly requests do to a router, and to the other callers."""
