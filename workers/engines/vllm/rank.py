"""One tensor-parallel rank's part in handoffs. It has a thread of its own, so it works on an idle engine."""

import asyncio
import math
import tempfile
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any

import torch

from transfer.pages.digester import use_device
from transfer.pages.layout import Layout
from transfer.pages.store import PageStore
from transfer.protocol.handshake import ShardInfo
from transfer.protocol.settings import HandoffSettings
from transfer.transports.shard import LocalShard
from workers.engines.base.ranks import answer_calls
from workers.engines.vllm.heads import cut_by_heads
from workers.engines.vllm.planes import Layer, segments

_RECORDED_STEPS = 8
"""More than the steps that can be in flight."""


@dataclass(frozen=True)
class RankInfo:
    address: str
    layers: Mapping[str, Layer]


class Rank:
    """Answers one `RankConnection`, on a socket in a private folder that is gone once it has connected."""

    def __init__(
        self,
        caches: Mapping[str, torch.Tensor],
        kernels: Mapping[str, str],
        heads: Mapping[str, int],
        blocks: int,
        shards: int,
    ) -> None:
        """It offers its caches as so many `shards`: more than one if the other pool has more ranks."""
        self._device = next(iter(caches.values())).device
        self._segments: list[dict[str, list[torch.Tensor]]] = [{} for _ in range(shards)]
        layers = {}
        for name, cache in caches.items():
            parts = cut_by_heads(name, cache, heads[name], blocks, shards)
            aliases = shards // len(parts)
            for number, of_shard in enumerate(self._segments):
                of_shard[name] = segments(parts[number // aliases], blocks)
            page_bytes = sum(view.shape[1] for view in self._segments[0][name])
            layers[name] = Layer(page_bytes, f"{kernels[name]} {_shape(parts[0])}", aliases)
        folder = tempfile.TemporaryDirectory(prefix="baton-rank-")
        listener = Listener(str(Path(folder.name, "socket")), "AF_UNIX")
        self.info = RankInfo(str(listener.address), layers)
        self._recorded: deque[tuple[int, torch.cuda.Event | None]] = deque(
            [(0, self._event())], _RECORDED_STEPS
        )
        self._new_step = threading.Condition()
        self._shards: list[LocalShard] = []
        threading.Thread(target=self._run, args=(listener, folder), name="baton-rank", daemon=True).start()

    def record(self, step: int) -> None:
        """On the model's thread: all of this step's writes, the zeroing of blocks included, are queued."""
        with self._new_step:
            self._recorded.append((step, self._event()))
            self._new_step.notify_all()

    def _event(self) -> torch.cuda.Event | None:
        if self._device.type != "cuda":
            return None
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _fence(self, step: int) -> None:
        """The step may still be on its way here, so an event recorded now would come too early."""
        with self._new_step:
            self._new_step.wait_for(lambda: self._recorded[-1][0] >= step)
            event = next(event for number, event in self._recorded if number >= step)
        if event is not None:
            event.synchronize()

    def _open(
        self, layout: Layout, layers: Mapping[str, Sequence[str]], settings: HandoffSettings
    ) -> list[ShardInfo]:
        aliases = math.gcd(*(plane.aliases for plane in layout.planes))
        for of_shard in self._segments[::aliases]:
            views = {
                plane: [view for name in names for view in of_shard[name]] for plane, names in layers.items()
            }
            self._shards += [LocalShard(PageStore(layout, views), settings)] * aliases
        return [shard.info for shard in self._shards]

    def _run(self, listener: Listener, folder: tempfile.TemporaryDirectory[str]) -> None:
        use_device(self._device)
        with folder, listener:
            connection = listener.accept()
        with connection:
            asyncio.run(self._serve(connection))

    async def _serve(self, connection: Connection) -> None:
        fences = ThreadPoolExecutor(None, "baton-fence", use_device, (self._device,))
        asyncio.get_running_loop().set_default_executor(fences)
        await answer_calls(connection, self._call)
        # Lets go of fences on steps that will never come.
        self.record(2**63)
        for shard in set(self._shards):
            shard.close()

    async def _call(self, method: str, arguments: Any) -> Any:
        if method == "open":
            return self._open(*arguments)
        if method == "fence":
            return await asyncio.to_thread(self._fence, *arguments)
        return await getattr(self._shards[arguments[0]], method)(*arguments[1:])


def _shape(cache: torch.Tensor) -> str:
    """A block's type, shape and order in memory, whatever the number of blocks."""
    sizes, strides = cache.shape[1:], cache.stride()[1:]
    order = sorted((dim for dim, size in enumerate(sizes) if size > 1), key=lambda dim: -strides[dim])
    return f"{str(cache.dtype).removeprefix('torch.')}{list(sizes)} order {order}"
