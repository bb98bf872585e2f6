"""HTTP APIs, prompts, routing, the Serve application and the command line. Never touches a tensor."""
