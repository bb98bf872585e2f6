"""A request between its body and its reply. Nothing here knows which API was called."""
