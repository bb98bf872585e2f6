"""Each API's request body as a pydantic model, with its translation into `CompletionParams`."""
