"""The Ray Serve application, and the processes that `baton serve` runs it in."""
