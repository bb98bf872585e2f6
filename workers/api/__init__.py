"""What routers and engines share: `Engine`, its request and output types, and the client. No torch."""
