"""The HTTP APIs. Each reads its request into one `Job`, and writes its reply from the same `Choice`s."""
