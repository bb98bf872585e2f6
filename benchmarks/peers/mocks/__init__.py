"""A worker with no model for each router, as a program. All give the same tokens at the same pace.

A request's first token comes at once, and the others at each multiple of the step on the monotonic clock.
The arguments are a JSON file with `model`, `tokens`, `pieces` and `step_seconds`, and a port if it needs one.
"""
