"""The engines, and the registry that names them."""
