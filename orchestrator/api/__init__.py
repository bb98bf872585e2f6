"""The HTTP APIs, which `registry` lists. `endpoints` takes a request through the folders:

1. `http/` checks the key and reads the body. `keys/` knows the keys and their limits.
2. `requests/` validates the body and translates it into `CompletionParams`, the same for every API.
3. `completion/` makes the workers' requests from those, and reads their tokens into choices.
4. `replies/` writes the choices in the API's shape, and `http/sender` sends that.
5. `records/` logs how it went.
"""
