"""The gRPC service through which routers reach a worker."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping

import grpc

from protos import worker_pb2 as pb
from protos.worker_pb2_grpc import WorkerServicer
from transfer.handoff.service import Context
from transfer.rpc.channels import Outbox
from workers.api import wire
from workers.api.request import Output
from workers.api.status import Introduction, WorkerStatus
from workers.server.lifecycle import RequestHandler


class WorkerService(WorkerServicer):
    def __init__(
        self,
        requests: RequestHandler,
        status: Callable[[bool, int | None, Mapping[str, int]], WorkerStatus],
        meet: Callable[[Introduction], None],
    ) -> None:
        self._requests = requests
        self._status = status
        self._meet = meet

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusReply:
        cursor = request.cache_cursor if request.HasField("cache_cursor") else None
        return wire.encode_status(self._status(request.metrics, cursor, request.tier_cursors))

    async def Introduce(self, request: pb.Introduction, context: Context) -> pb.Introduced:
        self._meet(wire.decode_introduction(request))
        return pb.Introduced()

    async def Session(self, request_iterator: AsyncIterator[pb.Orders], context: Context) -> None:
        outbox: Outbox[Output] = Outbox()
        speaker = asyncio.create_task(self._speak(outbox, context))
        try:
            while (orders := await context.read()) is not grpc.aio.EOF:
                for start in orders.starts:
                    self._requests.start(wire.decode_start(start), start.sources[:], outbox.put)
                for id in orders.moves:
                    self._requests.move(id)
                for id in orders.cancels:
                    self._requests.cancel(id)
        finally:
            self._requests.cancel_all(outbox.put)
            speaker.cancel()
            await asyncio.gather(speaker, return_exceptions=True)

    @staticmethod
    async def _speak(outbox: Outbox[Output], context: Context) -> None:
        while True:
            await context.write(wire.encode_step(await outbox.take()))
