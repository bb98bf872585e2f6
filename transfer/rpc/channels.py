"""The gRPC plumbing that workers and routers share."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import grpc

from transfer.rpc.credentials import TLS_NAME, Credentials
from transfer.rpc.token_check import TOKEN_HEADER, TokenCheck

T = TypeVar("T")

_MESSAGE_BYTES = 256 << 20
_OPTIONS = [
    ("grpc.max_receive_message_length", _MESSAGE_BYTES),
    ("grpc.max_send_message_length", _MESSAGE_BYTES),
    # Pings end the streams of a peer that has stopped or is cut off, which frees what they hold.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def _open_channel(address: str, credentials: Credentials) -> grpc.aio.Channel:
    options: list[tuple[str, int | str]] = [
        *_OPTIONS,
        # Traffic between workers never goes through a proxy that the environment names for downloads.
        ("grpc.enable_http_proxy", 0),
        # A connection of its own, so that a new channel does not inherit a dead one's back-off.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 1_000),
    ]
    if (tls := credentials.tls) is None:
        return grpc.aio.insecure_channel(address, options)
    options.append(("grpc.ssl_target_name_override", TLS_NAME))
    mutual = grpc.ssl_channel_credentials(tls.authority, tls.key, tls.certificate)
    return grpc.aio.secure_channel(address, mutual, options)


def open_server(host: str, credentials: Credentials) -> tuple[grpc.aio.Server, str]:
    """A server, yet to be started, on a free port; and its address."""
    options = [*_OPTIONS, ("grpc.so_reuseport", 0), ("grpc.http2.max_ping_strikes", 0)]
    server = grpc.aio.server(options=options, interceptors=[TokenCheck(credentials.token)])
    host = f"[{host}]" if ":" in host else host
    if (tls := credentials.tls) is None:
        port = server.add_insecure_port(f"{host}:0")
    else:
        mutual = grpc.ssl_server_credentials(
            [(tls.key, tls.certificate)], tls.authority, require_client_auth=True
        )
        port = server.add_secure_port(f"{host}:0", mutual)
    return server, f"{host}:{port}"


class Network(NamedTuple):
    """How a process reaches others and is reached. The simulation has one of its own."""

    open_channel: Callable[[str, Credentials], grpc.aio.Channel]
    open_server: Callable[[str, Credentials], tuple[grpc.aio.Server, str]]


GRPC = Network(_open_channel, open_server)


def dial(
    make_stub: Callable[[grpc.aio.Channel], T],
    address: str,
    credentials: Credentials,
    network: Network = GRPC,
) -> tuple[grpc.aio.Channel, T]:
    """A channel to a worker, and a stub on it whose every call shows the token."""
    channel = network.open_channel(address, credentials)
    stub = make_stub(channel)
    # An interceptor would do the same, but stands in the way of each message.
    for name, method in vars(stub).items():
        setattr(stub, name, partial(method, metadata=((TOKEN_HEADER, credentials.token),)))
    return channel, stub


def describe(error: grpc.aio.AioRpcError) -> str:
    return f"{error.code().name}: {error.details()}"


class Outbox(Generic[T]):
    """What waits to be written to a stream. Its one writer takes all that has gathered, for one message."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._filled = asyncio.Event()

    def put(self, item: T) -> None:
        self._items.append(item)
        self._filled.set()

    async def take(self, seconds: float | None = None) -> list[T]:
        """Empty if nothing came within `seconds`."""
        if not self._items:
            timer = (
                None if seconds is None else asyncio.get_running_loop().call_later(seconds, self._filled.set)
            )
            try:
                await self._filled.wait()
            finally:
                if timer:
                    timer.cancel()
        self._filled.clear()
        items, self._items = self._items, []
        return items
