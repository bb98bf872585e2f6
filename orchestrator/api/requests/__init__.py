"""Each API's request body, translated into a `Conversation` and `Options`."""
