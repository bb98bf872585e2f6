"""A worker: an engine, its handoffs, and the gRPC server in front of both. Knows nothing of Ray."""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from prometheus_client import CollectorRegistry

from protos.checkup_pb2_grpc import add_CheckupServicer_to_server
from protos.worker_pb2_grpc import add_WorkerServicer_to_server
from transfer.handoff.handoffs import Handoffs, PagedEngine
from transfer.protocol.handshake import hash_fields
from transfer.rpc.channels import GRPC, Network
from transfer.rpc.tasks import Tasks
from transfer.transports.shard import Shard
from workers.api.config import WorkerConfig
from workers.api.engine import Engine
from workers.api.request import FEATURES, Output
from workers.api.status import Introduction, WorkerStatus, new_worker_id
from workers.engines.registry import load_engine
from workers.server.checkup import CheckupService
from workers.server.fetching import Fetcher
from workers.server.lifecycle import RequestHandler
from workers.server.metrics import WorkerMetrics
from workers.server.probing.prober import Prober
from workers.server.probing.rounding import rounding_of
from workers.server.probing.runner import ProbeRunner
from workers.server.service import WorkerService
from workers.server.tier_reports import TierReports
from workers.server.tiering import TieredEngine, Tiering
from workers.server.warm_up import WarmUp

log = logging.getLogger(__name__)


class Unhealthy(Exception):
    """The worker must be restarted."""


class Worker:
    def __init__(
        self,
        config: WorkerConfig,
        engine: Engine,
        shards: Sequence[Shard],
        network: Network = GRPC,
        id: str | None = None,
    ) -> None:
        self.id = id or new_worker_id(config.role)
        self._config = config
        self._engine = engine
        self._shards = shards
        self._answer_fingerprint = hash_fields(engine.answer_identity)
        registry = CollectorRegistry()
        self._metrics = WorkerMetrics(engine, registry, self.id, config.role)
        self._tiering = tiering = Tiering(engine, shards, config.tiers) if config.tiers.enabled else None
        self._tier_reports = TierReports()
        registry.register(self._tier_reports)
        paged: PagedEngine = TieredEngine(engine, tiering) if tiering else engine
        self._handoffs = Handoffs(self.id, paged, shards, config.handoff, registry, network)
        self._server, self.address = network.open_server(config.handoff.host, config.handoff.credentials)
        self._requests = RequestHandler(
            engine, self._handoffs, config.min_handoff_tokens, self.address, tiering
        )
        fetch = Fetcher(engine, self._handoffs, tiering).fetch
        self._handoffs.serve(self._server, working=lambda: self._health_problem() is None, fetch=fetch)
        self._prober: Prober | None = None
        if config.probe_seconds:
            runner = ProbeRunner(engine, self._handoffs)
            rounding = rounding_of(config.engine, engine.identity)
            self._prober = Prober(
                self.id, runner, engine.max_length, rounding, config.probe_seconds, registry
            )
            if tiering:
                self._prober.on_wrong = lambda: tiering.disown(self._cache_epoch)
        add_WorkerServicer_to_server(WorkerService(self._requests, self.status, self._meet), self._server)
        add_CheckupServicer_to_server(CheckupService(engine, self._handoffs, config.handoff), self._server)
        self._warm_up = WarmUp(engine, shards)
        self._tasks = Tasks()
        self._crash: str | None = None
        self._draining = False
        self._routers_epoch = 0

    async def start(self) -> None:
        running = self._tasks.spawn(self._run_engine())
        if self._engine.warm_up_batches:
            warming = self._tasks.spawn(self._warm_up.run())
            await asyncio.wait([running, warming], return_when=asyncio.FIRST_COMPLETED)
            if self._crash:
                raise Unhealthy(f"worker {self.id} did not warm up: {self._crash}")
            await warming
        if self._tiering:
            await self._tiering.open(self._handoffs.greeting.fingerprint_hash)
            self._tier_reports.start(self._tiering.stores)
        if self._prober:
            await asyncio.wait([running, self._prober.start()], return_when=asyncio.FIRST_COMPLETED)
        await self._server.start()
        log.info("worker %s listens at %s", self.id, self.address)

    async def stop(self, grace_seconds: float = 0.0) -> None:
        """Wait, for so long at most, until leases have ended and requests have ended or been moved.

        What is left of that time is for the writes to the cache tiers.
        """
        self._draining = True
        if self._prober:
            await self._prober.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_seconds):
                while (self._requests or self._handoffs.leases) and self._health_problem() is None:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
                if self._tiering and self._health_problem() is None:
                    await self._tiering.flush()
        # Lets the last outputs leave. Sessions never end by themselves.
        await self._server.stop(grace=min(grace_seconds, 0.2))
        await self._handoffs.close()
        self._tier_reports.stop()
        if self._tiering:
            await self._tiering.close()
        await self._tasks.cancel()
        for shard in self._shards:
            shard.close()

    def configure(self, config: WorkerConfig) -> None:
        """Only `min_handoff_tokens` and `hang_seconds` may differ from those at the start."""
        self._config = config
        self._requests.set_min_handoff_tokens(config.min_handoff_tokens)

    def check_health(self) -> None:
        if self._prober and self._prober.delays_restart:
            return
        if health_problem := self._health_problem():
            raise Unhealthy(f"worker {self.id} must restart: {health_problem}")

    def status(
        self,
        metrics: bool = False,
        cache_cursor: int | None = None,
        tier_cursors: Mapping[str, int] | None = None,
    ) -> WorkerStatus:
        stats, health_problem = self._engine.stats(), self._health_problem()
        return WorkerStatus(
            id=self.id,
            role=self._config.role,
            pid=os.getpid(),
            fingerprint=self._handoffs.greeting.fingerprint_hash,
            answer_fingerprint=self._answer_fingerprint,
            max_length=self._engine.max_length,
            max_sequences=self._engine.max_sequences,
            step_tokens=self._engine.step_tokens,
            min_handoff_tokens=self._config.min_handoff_tokens,
            owed_tokens=stats.owed_tokens,
            running=stats.running,
            waiting=stats.waiting + self._requests.pulling,
            pages=stats.pages,
            healthy=health_problem is None,
            health_problem=health_problem or "",
            draining=self._draining,
            work=stats.work,
            first_answers=self._prober.first_answers if self._prober else (),
            wrong=self._is_wrong,
            cache_epoch=self._cache_epoch,
            features=self._engine.features,
            refused_features=frozenset(FEATURES) - self._engine.features,
            needs_handoff=self._engine.needs_handoff,
            metrics=self._metrics.text() if metrics else "",
            cache=None if cache_cursor is None else self._engine.cache_events(cache_cursor),
            tiers=self._tier_reports.statuses(),
            tier_events=self._tier_reports.events(tier_cursors or {}),
        )

    @property
    def _cache_epoch(self) -> int:
        return max(self._routers_epoch, self._tiering.epoch if self._tiering else 0)

    @property
    def _is_wrong(self) -> bool:
        return bool(self._prober and self._prober.health_problem)

    def _health_problem(self) -> str | None:
        if self._crash:
            return self._crash
        if self._prober and self._prober.health_problem:
            return self._prober.health_problem
        stats = self._engine.stats()
        if stats.step_seconds > self._config.hang_seconds:
            return f"one step has taken {stats.step_seconds:.0f} s"
        if (seconds := self._handoffs.device_seconds) > self._config.hang_seconds:
            return f"a fence or a digest has taken {seconds:.0f} s"
        seconds = self._tiering.quarantine_seconds if self._tiering else 0
        if seconds > self._config.handoff.quarantine_seconds:
            return f"a read from a cache tier has kept pages in quarantine for {seconds:.0f} s"
        return self._handoffs.health_problem

    def _meet(self, introduction: Introduction) -> None:
        self._routers_epoch = max(self._routers_epoch, introduction.cache_epoch)
        if self._tiering:
            self._tiering.raise_epoch(self._cache_epoch)
        if self._prober and not self._draining:
            self._prober.meet(introduction)

    def _deliver(self, outputs: list[Output]) -> None:
        if self._is_wrong:
            return  # Its routers end or restart its requests at their next poll.
        self._requests.deliver(outputs)
        self._warm_up.deliver(outputs)
        if self._prober:
            self._prober.runner.deliver(outputs)

    async def _run_engine(self) -> None:
        try:
            await self._engine.run(self._deliver)
        except Exception as error:
            log.exception("the engine of worker %s failed", self.id)
            self._crash = f"its engine failed: {error}"
            self._handoffs.abort_leases(f"worker {self.id} failed: {error}")
            self._requests.fail_all(f"worker {self.id} failed: {error}")


async def start_worker(config: WorkerConfig) -> Worker:
    """Load the model and serve, on the running event loop."""
    try:
        async with asyncio.timeout(config.start_seconds) as limit:
            worker = Worker(config, *await asyncio.to_thread(load_engine, config))
            await worker.start()
    except TimeoutError:
        if not limit.expired():
            raise
        raise Unhealthy(
            f"the model was not loaded and warmed up in {config.start_seconds:g} s; "
            "raise --start-seconds to wait longer"
        ) from None
    return worker
