"""A worker's part in `baton doctor`."""

import asyncio
import secrets
import time
from dataclasses import asdict

from protos import checkup_pb2 as pb
from protos.checkup_pb2_grpc import CheckupServicer
from transfer.handoff.handoffs import Handoffs
from transfer.handoff.peer import HandoffFailed, is_fallback
from transfer.handoff.service import Context
from transfer.pages.reservations import Reservation
from transfer.protocol.settings import HandoffSettings
from transfer.transports.link_rates import link_rate
from transfer.transports.ucx_paths import is_tcp
from workers.api.engine import Engine
from workers.api.request import Request
from workers.server.machine import examine_machine

_PROBE_TOKENS = 512


class CheckupService(CheckupServicer):
    def __init__(self, engine: Engine, handoffs: Handoffs, settings: HandoffSettings) -> None:
        self._engine = engine
        self._handoffs = handoffs
        self._settings = settings

    async def Examine(self, request: pb.Sources, context: Context) -> pb.Report:
        lacks_nixl = self._settings.transport != "grpc" and not all(
            s.nixl for s in self._handoffs.greeting.shards
        )
        machine = await asyncio.to_thread(
            examine_machine, "the worker's log has the cause" if lacks_nixl else ""
        )
        pairs = [await self._time(source, address) for source, address in sorted(request.addresses.items())]
        return pb.Report(machine=pb.Machine(**asdict(machine)), pairs=pairs)

    async def _time(self, source: str, address: str) -> pb.Pair:
        """Pull one prompt twice and keep neither: the second time, the source has nothing left to compute."""
        layout, limit = self._engine.layout, min(_PROBE_TOKENS, self._engine.max_length // 2)
        length = layout.resume_point(limit) or max(1, limit - 1)
        salt, began, shards = secrets.token_bytes(16), 0.0, len(self._handoffs.greeting.shards)

        async def reserve() -> Reservation:
            nonlocal began
            probe = Request(f"checkup-{secrets.token_hex(8)}", [0] * (length + 1), max_tokens=1, salt=salt)
            reservation = await self._engine.reserve(probe)
            began = time.monotonic()
            return reservation

        try:
            peer = await self._handoffs.peer(address)
            for _ in range(2):
                bytes_before, seconds_before = peer.read_bytes, peer.clock.busy_seconds
                reservation = (await self._handoffs.pull(address, length, reserve)).reservation
                seconds = time.monotonic() - began
                moved = sum(
                    len(reservation.empty[plane.name]) * plane.page_bytes * shards // plane.aliases
                    for plane in layout.planes
                )
                self._engine.release(reservation)
        except HandoffFailed as failure:
            return pb.Pair(source=source, error=str(failure))
        read_bytes, read_seconds = peer.read_bytes - bytes_before, peer.clock.busy_seconds - seconds_before
        gpus = {shard.nixl.device for shard in self._handoffs.greeting.shards if shard.nixl}
        return pb.Pair(
            source=source,
            transport=peer.transport,
            fallback=is_fallback(self._settings, peer.transport),
            bytes=moved,
            seconds=seconds,
            reason=peer.reason,
            nixl_over_tcp=any(map(is_tcp, peer.paths)),
            read_bytes=read_bytes,
            read_seconds=read_seconds,
            link_bytes_a_second=await asyncio.to_thread(link_rate, peer.paths, len(gpus)),
        )
