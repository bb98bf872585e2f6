"""Clients that take a place at the router and then do not play their part."""

import asyncio
import contextlib
import json
import socket

from tests.chaos.workload import HANG_SECONDS
from tests.support.completions import body_of, prompt_of


@contextlib.asynccontextmanager
async def stop_reading(endpoint):
    """Ask for a long stream, and take nothing after its status, which this gives."""
    body = json.dumps(body_of(endpoint, prompt_of(9, 0), 1500, stream=True, logprobs=20)).encode()
    async with _posting(endpoint, body, len(body)) as client:
        yield await _status(client)


async def stall_upload(endpoint):
    """Stop one byte short of a body's end. Returns the status of the router's reply."""
    body = json.dumps(body_of(endpoint, prompt_of(9, 0), 16)).encode()
    async with _posting(endpoint, body[:-1], len(body)) as client:
        return await _status(client)


async def _status(client):
    async with asyncio.timeout(HANG_SECONDS):
        return int((await asyncio.get_running_loop().sock_recv(client, 64)).split()[1])


@contextlib.asynccontextmanager
async def _posting(endpoint, body, length):
    loop = asyncio.get_running_loop()
    head = "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    with socket.socket() as client:
        client.setblocking(False)
        # Small segments, or the kernel's buffers would take a whole answer.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        await loop.sock_connect(client, ("127.0.0.1", int(endpoint.url.rpartition(":")[2])))
        await loop.sock_sendall(client, f"{head}Content-Length: {length}\r\n\r\n".encode() + body)
        yield client
