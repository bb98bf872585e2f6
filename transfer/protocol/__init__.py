"""The two state machines, their messages and the handshake. No I/O."""
