"""Serve's replicas: thin shells that start, announce, check and drain a worker or a router.

Serve awaits `__init__` and `__del__`, and runs every method on one event loop.
"""

import asyncio
import logging
import os
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import ray
from ray import serve

from orchestrator.cluster.cores import enter_reserved_cores
from orchestrator.cluster.credentials import cluster_credentials
from orchestrator.cluster.directory import Directory
from orchestrator.cluster.folders import leave_shared_folders
from orchestrator.cluster.imports import import_quickly
from orchestrator.cluster.live_settings import LiveSettings, publish
from orchestrator.cluster.logs import set_log_level, show_logs
from orchestrator.cluster.ray_internals import (
    keep_replica_log_open,
    keep_replica_on_loopback,
    replica_actor_name,
    replica_id,
    replica_id_of,
    replica_user_config,
)
from orchestrator.cluster.reporting import report_store, request_store
from orchestrator.cluster.revision import model_key, with_commit
from orchestrator.cluster.switchover import wait_until_routable
from orchestrator.config.errors import ConfigError
from orchestrator.config.live import with_changes
from orchestrator.config.settings import Config
from orchestrator.config.sources import with_secrets
from orchestrator.operations.counts import worker_report
from orchestrator.operations.reports import Report, Reporter
from transfer.rpc import tracing
from workers.checkpoint.files import CheckpointError

if TYPE_CHECKING:
    from fastapi import FastAPI

log = logging.getLogger(__name__)

FOLLOW_SECONDS = 0.5
SEARCH_SECONDS = 0.1
"""The same for a router that cannot answer yet."""
ANNOUNCE_SECONDS = 4 * FOLLOW_SECONDS
"""For the routers to find a new worker, and to get its first status."""
JOIN_SECONDS = 10.0
"""For a router to find its workers, before it takes connections from the others on its port."""


class WorkerReplica:
    async def __init__(self, config: Config, role: Literal["prefill", "decode"], threads: int) -> None:  # type: ignore[misc]
        if config.prefill_cores and role == "prefill":
            enter_reserved_cores()
        node = _prepare_process(role, config)
        import_quickly("workers.server.worker")  # Imports torch, which a router must not.
        from workers.server.worker import start_worker

        self._drain_seconds = config.drain_seconds
        application = _application(config)
        self._directory = Directory(application, model_key(config))
        config = await asyncio.to_thread(with_commit, config, application)
        threads = min(threads, len(os.sched_getaffinity(0)))
        credentials = await asyncio.to_thread(
            cluster_credentials, with_secrets(config, os.environ), application
        )
        settings = LiveSettings(application, config)
        set_log_level((config := await settings.start()).log_level)
        self._worker_config = partial(
            Config.worker, role=role, host=node, threads=threads, credentials=credentials
        )
        self._worker = await start_worker(self._worker_config(config))
        blank = Report(self._worker.id, role, replica_id())
        self._reporter = Reporter(
            report_store(application), lambda: worker_report(blank, self._worker.status(metrics=True))
        )
        self._tasks = [*map(asyncio.create_task, (settings.follow(self._apply), self._reporter.run()))]
        self._member = await asyncio.to_thread(
            self._directory.join, role, self._worker.id, self._worker.address
        )
        # In a rolling change, Serve stops another worker of the pool the moment that this call ends.
        if sum(member.role == role for member in await asyncio.to_thread(self._directory.members)) > 1:
            await asyncio.sleep(ANNOUNCE_SECONDS)

    async def check_health(self) -> None:
        self._worker.check_health()

    async def __del__(self) -> None:
        if hasattr(self, "_member"):  # Serve calls this after a failed start too.
            leave = asyncio.to_thread(self._directory.leave, self._member)
            await asyncio.gather(
                self._reporter.announce_leaving(), leave, self._worker.stop(self._drain_seconds)
            )
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(self._reporter.post(), asyncio.to_thread(tracing.stop))

    async def _apply(self, config: Config) -> None:
        set_log_level(config.log_level)
        self._worker.configure(self._worker_config(config))


class RouterReplica:
    async def __init__(self, config: Config, gpus: dict[str, float], *pools: object) -> None:  # type: ignore[misc]
        """`gpus` are a worker's, by pool. `pools` only makes the workers part of the application: no request
        goes through Serve's handles."""
        from orchestrator.cluster.http import HttpServer, collect_less_often, url_of
        from orchestrator.cluster.recent_requests import RecentRequestsExchange
        from orchestrator.cluster.router_metrics import RouterMetrics
        from orchestrator.cluster.scaling import make_scaler
        from orchestrator.operations.inspector import Inspector
        from orchestrator.operations.recorder import Recorder
        from orchestrator.routing.dispatcher import Dispatcher
        from orchestrator.routing.timeouts import Timeouts
        from workers.api.client import WorkerClient

        node = _prepare_process("router", config)
        config = with_secrets(config, os.environ)
        self._url = url_of(config.host, config.port, node)
        endpoint = f"{node}:{config.port}"
        self._application = application = _application(config)
        self._directory = Directory(application, model_key(config))
        config = await asyncio.to_thread(with_commit, config, application)
        credentials = await asyncio.to_thread(cluster_credentials, config, application)
        self._settings = LiveSettings(application, config)
        if (changes := replica_user_config()) is not None:
            await self._publish(changes)
        set_log_level((config := await self._settings.start()).log_level)
        self._dispatcher = Dispatcher(
            max_requests=config.max_requests,
            pools=config.pools,
            endpoint=endpoint,
            timeouts=Timeouts(missed_polls=config.missed_polls, replacement=config.replacement_seconds),
            connect=partial(WorkerClient, credentials=credentials),
        )
        self._metrics = RouterMetrics(replica_id())
        metrics_port = await self._metrics.listen()
        recorder = Recorder(Report(_router_id(replica_actor_name()), "router", replica_id()))
        self._reporter = Reporter(report_store(application), recorder.measure)
        self._inspector = inspector = Inspector(
            credentials, self._reporter.read, self._dispatcher.slow_workers, lambda: self._dispatcher.ready
        )
        self._gpus = gpus
        self._scaler = make_scaler(config, application, gpus, one_host=node == "127.0.0.1")
        collect_less_often()
        app = await self._make_app(config)
        self._leads = False
        planner = self._scaler.run(self._inspector.overview, leads=lambda: self._leads)
        retiring = self._reporter.keep_retiring(
            lambda: {*inspector.workers, *inspector.routers}, leads=lambda: self._leads
        )
        self._tasks = [*map(asyncio.create_task, (planner, retiring, self._follow(endpoint)))]
        store, recent = request_store(application), app.state.service.recent
        exchange = RecentRequestsExchange(replica_actor_name(), store, recent)
        self._tasks.append(asyncio.create_task(exchange.run()))
        self._member = await asyncio.to_thread(
            self._directory.join, "router", str(os.getpid()), endpoint, metrics_port
        )
        # The kernel would let both listen, and spread the callers over the two. Checked after joining, so
        # that of two that start together at least one sees the other.
        if others := await asyncio.to_thread(self._directory.others_at, endpoint):
            raise ConfigError(f"the application {min(others)} listens on {endpoint}; choose another port")
        await self._find_workers(endpoint)
        self._http = HttpServer(app, config.host, config.port, config.drain_seconds)
        self._tasks += map(asyncio.create_task, (self._settings.follow(self._apply), self._reporter.run()))
        if config.slots:
            await wait_until_routable(lambda: self._dispatcher.ready, config.start_seconds)

    async def reconfigure(self, changes: Any) -> None:
        """Serve's call with a new `user_config`. It would replace a router that raised here."""
        try:
            await self._publish(changes)
        except (ConfigError, CheckpointError) as error:
            log.error("Keeping the last settings, and no new router can start with these: %s", error)

    async def url_if_ready(self) -> str | None:
        return self._url if self._dispatcher.ready else None

    async def check_health(self) -> None:
        self._http.check_health()

    async def __del__(self) -> None:
        if hasattr(self, "_http"):
            leave = asyncio.to_thread(self._directory.leave, self._member)
            await asyncio.gather(self._reporter.announce_leaving(), leave, self._http.stop())
            for task in self._tasks:
                task.cancel()
            self._metrics.close()
            await self._dispatcher.close()
            await asyncio.gather(self._reporter.post(), asyncio.to_thread(tracing.stop))

    async def _publish(self, changes: Any) -> None:
        """For all replicas, this one too. Raises `ConfigError` or `CheckpointError`."""
        from orchestrator.chat.model import load_model

        settings = with_changes(self._settings.deployed, changes).api()
        if settings != self._settings.current.api():
            await asyncio.to_thread(load_model, settings)
        await asyncio.to_thread(publish, self._application, changes)

    async def _apply(self, config: Config) -> None:
        from orchestrator.cluster.scaling import planner_targets

        if config.api() != self._settings.current.api():
            self._http.app = await self._make_app(config, replaces=self._http.app)
        self._dispatcher.configure(config.max_requests, config.missed_polls, config.replacement_seconds)
        self._scaler.targets = planner_targets(config, self._gpus)
        set_log_level(config.log_level)

    async def _make_app(self, config: Config, replaces: "FastAPI | None" = None) -> "FastAPI":
        from orchestrator.api.app import create_app
        from orchestrator.operations.routes import add_routes

        app = await asyncio.to_thread(
            create_app, self._dispatcher, config.api(), routers=self._metrics.page, replaces=replaces
        )
        add_routes(app, config.served_model_name or config.model, self._inspector, self._scaler)
        return app

    async def _find_workers(self, endpoint: str) -> None:
        """The kernel gives a share of the port's connections to a router as soon as it listens."""
        members = await asyncio.to_thread(self._directory.members)
        if sum(m.address == endpoint for m in members) > 1 and any(m.role == "decode" for m in members):
            with suppress(TimeoutError):
                async with asyncio.timeout(JOIN_SECONDS):
                    while not self._dispatcher.ready:  # noqa: ASYNC110
                        await asyncio.sleep(0.05)

    async def _follow(self, endpoint: str) -> None:
        while True:
            try:
                members = await asyncio.to_thread(self._directory.members)
                self._metrics.ports = [m.metrics_port for m in members if m.address == endpoint]
                workers = {member.id: member.address for member in members if member.role != "router"}
                self._inspector.workers = workers
                self._inspector.routers = [_router_id(m.actor) for m in members if m.role == "router"]
                first = min(((m.address, m.id) for m in members if m.role == "router"), default=None)
                self._leads = first == (endpoint, str(os.getpid()))
                await self._dispatcher.follow(workers, [m.address for m in members if m.role == "router"])
            except Exception as error:
                log.warning("Cannot follow the list of workers, so keeping the last one: %r", error)
            await asyncio.sleep(FOLLOW_SECONDS if self._dispatcher.ready else SEARCH_SECONDS)


def _router_id(actor: str) -> str:
    return f"router-{replica_id_of(actor)}"


def _application(config: Config) -> str:
    """The name of this replica's application. A Serve config gives it outside the settings."""
    name = serve.get_replica_context().app_name
    if "name" in config.model_fields_set and config.name != name:
        raise ConfigError(f"name is {config.name!r} in the args of the application {name!r}; remove it there")
    return name


def _prepare_process(role: str, config: Config) -> str:
    """Returns the node's address."""
    keep_replica_log_open()
    show_logs(config.log_level)
    leave_shared_folders()
    if tracing.is_requested(os.environ):
        from transfer.rpc.otel import OtlpExporter  # Slow to import.

        tracing.start(OtlpExporter(f"baton-{role}", os.environ))
    node: str = ray.util.get_node_ip_address()
    if node == "127.0.0.1":
        keep_replica_on_loopback()
    return node
