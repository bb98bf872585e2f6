"""A router's connection to one worker. Imports no torch."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import grpc

from protos import worker_pb2 as pb
from protos.worker_pb2_grpc import WorkerStub
from transfer.protocol.handshake import Mismatch
from transfer.rpc.channels import GRPC, Network, Outbox, describe, dial
from transfer.rpc.credentials import THIS_PROCESS, Credentials
from transfer.rpc.tasks import Tasks
from workers.api import wire
from workers.api.request import Finish, Output, Request
from workers.api.status import Introduction, WorkerStatus
from workers.api.tier_status import TIERS

_STATUS_SECONDS = 10.0
_ORDERS_BYTES = 256 << 10
"""A message is written once it is this large, which also gives the event loop a turn."""
_SLICE_TOKENS = 32768
"""The most of a prompt that is encoded without a pause for the event loop."""


class WorkerUnreachable(Exception):
    """The worker does not answer, or speaks no protocol version of ours."""


class Session:
    """A router's requests on one worker, over one stream. No method raises or calls back."""

    def __init__(
        self,
        stub: WorkerStub,
        tasks: Tasks,
        on_outputs: Callable[[list[Output]], None],
        on_end: Callable[[str], None],
    ) -> None:
        self._outbox: Outbox[pb.Orders | str] = Outbox()
        """A string is a key of `_starts`."""
        self._starts: dict[str, tuple[Request, Sequence[str]]] = {}
        """Each is encoded only when its turn comes. Until then, a request's choices share one prompt."""
        self._on_outputs = on_outputs
        self._tasks = tasks
        self._closed = False
        self._listener = tasks.spawn(self._listen(stub, on_outputs, on_end))

    def start(self, request: Request, sources: Sequence[str]) -> None:
        """`sources` are the addresses of workers to pull the prompt's pages from, best first."""
        self._starts[request.id] = request, sources
        self._outbox.put(request.id)

    def cancel(self, id: str) -> None:
        """Outputs that are already on their way still arrive."""
        if self._starts.pop(id, None) is None:
            self._outbox.put(pb.Orders(cancels=[id]))

    def move(self, id: str) -> None:
        """Have a request end with `Finish.MOVED`. The worker keeps its pages until it is cancelled."""
        self._outbox.put(pb.Orders(moves=[id]))

    def close(self) -> None:
        """Cancel all of the session's requests. Nothing more is heard, not even `on_end`."""
        self._closed = True
        self._listener.cancel()

    async def _listen(
        self, stub: WorkerStub, on_outputs: Callable[[list[Output]], None], on_end: Callable[[str], None]
    ) -> None:
        reason = "the connection to the worker was closed"
        try:
            call = stub.Session()
            speaker = self._tasks.spawn(self._speak(call))
            try:
                while (step := await call.read()) is not grpc.aio.EOF and not self._closed:
                    on_outputs(wire.decode_step(step))
            finally:
                speaker.cancel()
                call.cancel()
        except grpc.aio.AioRpcError as error:
            reason = describe(error)
        except grpc.aio.UsageError:
            pass
        finally:
            if not self._closed:
                on_end(reason)

    async def _speak(self, call: grpc.aio.StreamStreamCall[pb.Orders, pb.Step]) -> None:
        # If the stream breaks, its reader reports why.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                orders, size = pb.Orders(), 0
                for item in await self._outbox.take():
                    if size > _ORDERS_BYTES:
                        await call.write(orders)
                        orders, size = pb.Orders(), 0
                    if not isinstance(item, str):
                        orders.MergeFrom(item)
                        size += item.ByteSize()
                    elif item in self._starts:
                        size += await self._add_start(orders, *self._starts.pop(item))
                if size:
                    await call.write(orders)

    async def _add_start(self, orders: pb.Orders, request: Request, sources: Sequence[str]) -> int:
        """Returns about the bytes that it adds."""
        prompt = request.prompt
        try:
            head = request if len(prompt) <= _SLICE_TOKENS else replace(request, prompt=())
            start = wire.encode_start(head, sources)
            size = start.ByteSize()
            for at in range(len(head.prompt), len(prompt), _SLICE_TOKENS):
                await asyncio.sleep(0)
                start.prompt.extend(prompt[at : at + _SLICE_TOKENS])
                size += 3 * _SLICE_TOKENS
        except (TypeError, ValueError) as error:
            if not self._closed:
                message = f"The request cannot be sent to a worker: {error}"
                self._on_outputs([Output(request.id, None, Finish.INVALID, error=message)])
            return 0
        orders.starts.append(start)
        return size


class WorkerClient:
    def __init__(
        self, address: str, credentials: Credentials = THIS_PROCESS, network: Network = GRPC
    ) -> None:
        self.address = address
        self._channel, self._stub = dial(WorkerStub, address, credentials, network)
        self._tasks = Tasks()
        self._cache_cursor = 0
        self._tier_cursors = dict.fromkeys(TIERS, 0)

    async def status(self, metrics: bool = False) -> WorkerStatus:
        request = pb.StatusRequest(
            metrics=metrics, cache_cursor=self._cache_cursor, tier_cursors=self._tier_cursors
        )
        try:
            status = wire.decode_status(await self._stub.Status(request, timeout=_STATUS_SECONDS))
        except grpc.aio.AioRpcError as error:
            raise WorkerUnreachable(f"the worker at {self.address}: {describe(error)}") from None
        except (Mismatch, grpc.aio.UsageError) as error:
            raise WorkerUnreachable(f"the worker at {self.address}: {error}") from None
        if status.cache:
            # Even backward, after a reply that was overtaken: the next one then repairs what it undid.
            self._cache_cursor = status.cache.cursor
        self._tier_cursors.update((name, events.cursor) for name, events in status.tier_events.items())
        return status

    def introduce(self, introduction: Introduction) -> None:
        """Does not wait. If it is lost, the next one makes up for it."""
        self._tasks.spawn(self._introduce(wire.encode_introduction(introduction)))

    async def _introduce(self, introduction: pb.Introduction) -> None:
        with suppress(grpc.aio.AioRpcError, grpc.aio.UsageError):
            await self._stub.Introduce(introduction, timeout=_STATUS_SECONDS)

    def session(self, on_outputs: Callable[[list[Output]], None], on_end: Callable[[str], None]) -> Session:
        """`on_outputs` gets each step; `on_end`, the reason if the stream breaks and ends its requests."""
        return Session(self._stub, self._tasks, on_outputs, on_end)

    async def close(self) -> None:
        """Sessions that are still open get their `on_end`."""
        await self._channel.close()
        await self._tasks.cancel()
