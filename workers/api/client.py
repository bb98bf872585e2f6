"""A router's connection to one worker. Imports no torch."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

import grpc

from protos import worker_pb2 as pb
from protos.worker_pb2_grpc import WorkerStub
from transfer.protocol.handshake import Mismatch
from transfer.rpc.channels import GRPC, Network, Outbox, describe, dial
from transfer.rpc.credentials import THIS_PROCESS, Credentials
from transfer.rpc.tasks import Tasks
from workers.api import wire
from workers.api.request import Output, Request
from workers.api.status import Introduction, WorkerStatus

_STATUS_SECONDS = 10.0
_ORDERS_BYTES = 16 << 20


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
        self._outbox: Outbox[pb.Orders] = Outbox()
        self._tasks = tasks
        self._closed = False
        self._listener = tasks.spawn(self._listen(stub, on_outputs, on_end))

    def start(self, request: Request, sources: Sequence[str]) -> None:
        """`sources` are the addresses of workers to pull the prompt's pages from, best first."""
        self._outbox.put(pb.Orders(starts=[wire.encode_start(request, sources)]))

    def cancel(self, id: str) -> None:
        """Outputs that are already on their way still arrive."""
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
                    orders.MergeFrom(item)
                    size += item.ByteSize()
                await call.write(orders)


class WorkerClient:
    def __init__(
        self, address: str, credentials: Credentials = THIS_PROCESS, network: Network = GRPC
    ) -> None:
        self.address = address
        self._channel, self._stub = dial(WorkerStub, address, credentials, network)
        self._tasks = Tasks()
        self._cache_cursor = 0

    async def status(self, metrics: bool = False) -> WorkerStatus:
        request = pb.StatusRequest(metrics=metrics, cache_cursor=self._cache_cursor)
        try:
            status = wire.decode_status(await self._stub.Status(request, timeout=_STATUS_SECONDS))
        except grpc.aio.AioRpcError as error:
            raise WorkerUnreachable(f"the worker at {self.address}: {describe(error)}") from None
        except (Mismatch, grpc.aio.UsageError) as error:
            raise WorkerUnreachable(f"the worker at {self.address}: {error}") from None
        if status.cache:
            # Even backward, after a reply that was overtaken: the next one then repairs what it undid.
            self._cache_cursor = status.cache.cursor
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
