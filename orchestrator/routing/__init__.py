"""Which workers take a request, and its life among them. Nothing here knows Ray."""
