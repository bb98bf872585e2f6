"""A worker's cache tiers: when its requests and jobs load from them, and their part in its start and stop."""

import asyncio
import logging
from collections.abc import Sequence

import torch

from transfer.pages.reservations import Committed, NoRoom, PrefillJob, Reservation
from transfer.pages.seals import Pages
from transfer.rpc.tasks import Tasks
from transfer.rpc.tracing import PROBE_TENANT
from transfer.tiers.blocks import Blocks
from transfer.tiers.loader import Loader, TierHit
from transfer.tiers.opening import open_stores
from transfer.tiers.saver import Saver
from transfer.tiers.settings import TierSettings
from transfer.tiers.store import TierStore
from transfer.transports.shard import Shard
from workers.api.engine import Engine
from workers.api.request import Request
from workers.permissions import exposure

log = logging.getLogger(__name__)


class Tiering:
    """`open` comes first."""

    def __init__(self, engine: Engine, shards: Sequence[Shard], settings: TierSettings) -> None:
        if engine.tier_problem:
            raise ValueError(
                f"this worker cannot have cache tiers, since {engine.tier_problem}; "
                "drop --host-cache-gib and --disk-cache-dir"
            )
        self.stores: Sequence[TierStore] = ()
        self._engine = engine
        self._shards = shards
        self._settings = settings
        self._loading = 0
        self._tasks = Tasks()

    async def open(self, fingerprint: str) -> None:
        # Stored pages outlast an upgrade of torch, whose kernels may then round differently.
        fingerprint = f"{fingerprint} torch {torch.__version__}"
        blocks = Blocks(self._engine.layout, len(self._shards), fingerprint)
        self.stores = await asyncio.to_thread(open_stores, self._settings, blocks.shape, exposure)
        self._loader = Loader(self._engine, self._shards, blocks, self.stores)
        self._saver = Saver(self._engine, self._shards, blocks, self.stores)
        self._engine.on_cached = self._saver.add

    async def flush(self) -> None:
        """Wait until all that the engine has cached is written or dropped."""
        await self._saver.flush()

    async def close(self) -> None:
        if self.stores:
            await asyncio.gather(self._saver.close(), self._loader.close(), self._tasks.cancel())
            for store in self.stores:
                store.close()

    @property
    def epoch(self) -> int:
        return max((store.epoch for store in self.stores), default=0)

    @property
    def quarantine_seconds(self) -> float:
        return self._loader.quarantine_seconds if self.stores else 0.0

    def raise_epoch(self, epoch: int) -> None:
        """A restarted server goes on from this epoch, so what routers have put out of reach stays so."""
        for store in self.stores:
            if store.epoch < epoch:
                self._tasks.spawn(asyncio.to_thread(store.raise_epoch, epoch))

    def disown(self, epoch: int) -> None:
        """This worker has computed wrongly in `epoch`. The server may stop before a router hears of it."""
        self.raise_epoch(epoch + 1)
        if self.stores:
            self._tasks.spawn(self._saver.close())

    async def find(self, request: Request) -> TierHit:
        """Nothing is looked up for a prompt that the pool has, and will have until it runs."""
        length = len(request.prompt) + len(request.generated) - 1
        if request.scores_prompt or self._is_safely_cached(length - self._engine.uncached(request), length):
            return TierHit()
        return await self._loader.find([*request.prompt, *request.generated], request.salt, length)

    async def load(self, request: Request, hit: TierHit) -> Committed | None:
        """None means that the engine computes what its pool lacks."""
        if not hit.limit:
            return None
        length = len(request.prompt) + len(request.generated) - 1
        return await self._load(request, hit, length - self._engine.uncached(request))

    def may_load(self, job: PrefillJob) -> bool:
        """One that the pool has whole must not queue for pages: its sink's own may be waiting for it."""
        point = self._engine.layout.resume_point(len(job.prefix) - self._engine.least_computed)
        return job.tenant != PROBE_TENANT and self._engine.job_hit(job) < point

    async def load_job(self, job: PrefillJob) -> Committed | None:
        length = len(job.prefix) - self._engine.least_computed
        hit = await self._loader.find(job.known_tokens, job.prefix.salt, length)
        return await self._load(job, hit, self._engine.job_hit(job))

    def _is_safely_cached(self, cached: int, length: int) -> bool:
        point = self._engine.layout.resume_point(length)
        return cached >= point and not (point and self._has_queue)

    @property
    def _has_queue(self) -> bool:
        return bool(self._loading or self._engine.stats().waiting)

    async def _load(self, owner: Request | PrefillJob, hit: TierHit, cached: int) -> Committed | None:
        # Whatever goes first may evict the pool's hit. A reservation then loads what has gone.
        if hit.length <= cached and not (0 < hit.length == cached and self._has_queue):
            self._loader.count_miss(hit, cached)
            return None
        self._loading += 1
        try:
            reservation = await self._engine.reserve(owner, hit.length)
        except (NoRoom, ValueError):  # The engine says what is wrong with it, once it has it.
            return None
        finally:
            self._loading -= 1
        return await self._loader.load(hit, reservation, cached)


class TieredEngine:
    """An engine as handoffs see it, whose jobs first load what the tiers have."""

    def __init__(self, engine: Engine, tiering: Tiering) -> None:
        self.layout, self.identity = engine.layout, engine.identity
        self.pins, self.seals = engine.pins, engine.seals
        self._engine = engine
        self._tiering = tiering
        self._loading: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks()

    def prefill(self, job: PrefillJob) -> None:
        if self._tiering.may_load(job):
            self._loading[job.id] = self._tasks.spawn(self._load(job))
        else:
            self._engine.prefill(job)

    def cancel(self, id: str) -> None:
        if task := self._loading.pop(id, None):
            task.cancel()
        self._engine.cancel(id)

    def recheck(self, pages: Pages) -> None:
        self._engine.recheck(pages)

    def quarantine(self, reservation: Reservation) -> None:
        self._engine.quarantine(reservation)

    def refuse_oversized(self) -> None:
        self._engine.refuse_oversized()

    def release(self, reservation: Reservation) -> None:
        self._engine.release(reservation)

    async def _load(self, job: PrefillJob) -> None:
        try:
            committed = await self._tiering.load_job(job)
        except Exception:  # Its sink would wait for ever.
            log.exception("job %s could not use the cache tiers, so it is computed", job.id)
            committed = None
        del self._loading[job.id]
        self._engine.prefill(job, committed)
