"""Each API's reply, streamed or whole, written from the parts of its choices."""
