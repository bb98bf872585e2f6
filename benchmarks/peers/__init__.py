"""`make bench`: Baton beside other servers and routers, in turn on the same cores."""
