"""The HTTP side of every API: keys, reading a body, sending a reply, and the OpenAPI document."""
