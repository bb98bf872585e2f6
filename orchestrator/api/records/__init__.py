"""What a router keeps and tells of each request: its line in the log, its span, and the recent ones."""
