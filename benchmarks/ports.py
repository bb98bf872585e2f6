"""Ports for the servers that benchmarks and tests start."""

import random
import socket
from contextlib import suppress

# Above Ray's workers' ports, and below those that Linux hands out to any socket while a server is starting.
_PORTS = iter(random.SystemRandom().sample(range(20000, 32000), 12000))


def free_port() -> int:
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")
