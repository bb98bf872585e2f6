"""The worker's end of a rank: `Shard`s that forward each call to where the pages are."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from transfer.protocol.handshake import ShardInfo
from transfer.protocol.settings import HandoffSettings
from workers.engines.base.ranks import ForwardingShard, RankConnection
from workers.engines.vllm.planes import CacheMap


def open_shards(
    addresses: Sequence[str], cache: CacheMap, settings: HandoffSettings, horizon: Callable[[], int]
) -> list["RankShard"]:
    """Those of all ranks, in order. `horizon` tells the last step whose writes a fence must wait for."""
    return [
        RankShard(rank, number, info, horizon)
        for rank in map(RankConnection, addresses)
        for number, info in enumerate(rank.submit("open", cache.layout, cache.layers, settings).result())
    ]


class RankShard(ForwardingShard):
    def __init__(
        self, rank: RankConnection, number: int, info: ShardInfo, horizon: Callable[[], int]
    ) -> None:
        super().__init__(rank, number, info)
        self._horizon = horizon

    def fence(self) -> Awaitable[None]:
        return self.fence_step(self._horizon())

    def fence_step(self, step: int) -> Awaitable[None]:
        return asyncio.wrap_future(self._rank.submit("fence", step))
