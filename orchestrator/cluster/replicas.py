"""Serve's replicas: thin shells that start, announce, check and drain a worker or a router.

Serve awaits `__init__` and `__del__`, and runs every method on one event loop.
"""

import asyncio
import logging
import os
from functools import partial
from typing import Literal

import ray
from ray import serve

from orchestrator.cluster.credentials import cluster_credentials
from orchestrator.cluster.directory import Directory
from orchestrator.cluster.folders import leave_shared_folders
from orchestrator.cluster.ray_internals import keep_replica_log_open, keep_replica_on_loopback, replica_id
from orchestrator.cluster.revision import model_key, with_commit
from orchestrator.cluster.switchover import wait_until_routable
from orchestrator.config.errors import ConfigError
from orchestrator.config.settings import Config
from orchestrator.config.sources import with_secrets
from transfer.rpc import tracing

log = logging.getLogger(__name__)

FOLLOW_SECONDS = 0.5


class WorkerReplica:
    async def __init__(self, config: Config, role: Literal["prefill", "decode"], threads: int) -> None:  # type: ignore[misc]
        node = _prepare_process(role)
        from workers.server.worker import start_worker  # Imports torch, which a router must not.

        self._drain_seconds = config.drain_seconds
        application = _application(config)
        self._directory = Directory(application, model_key(config))
        config = await asyncio.to_thread(with_commit, config, application)
        threads = min(threads, os.cpu_count() or 1)
        credentials = await asyncio.to_thread(
            cluster_credentials, with_secrets(config, os.environ), application
        )
        self._worker = await start_worker(
            config.worker(role, host=node, threads=threads, credentials=credentials)
        )
        self._member = await asyncio.to_thread(
            self._directory.join, role, self._worker.id, self._worker.address
        )

    async def check_health(self) -> None:
        self._worker.check_health()

    async def __del__(self) -> None:
        if hasattr(self, "_member"):  # Serve calls this after a failed start too.
            leave = asyncio.to_thread(self._directory.leave, self._member)
            await asyncio.gather(leave, self._worker.stop(self._drain_seconds))
            await asyncio.to_thread(tracing.stop)


class RouterReplica:
    async def __init__(self, config: Config, gpus: dict[str, float], *pools: object) -> None:  # type: ignore[misc]
        """`gpus` are a worker's, by pool. `pools` only makes the workers part of the application: no request
        goes through Serve's handles."""
        from orchestrator.api.app import create_app
        from orchestrator.cluster.http import HttpServer, url_of
        from orchestrator.cluster.router_metrics import RouterMetrics
        from orchestrator.cluster.scaling import make_scaler
        from orchestrator.operations.inspector import Inspector
        from orchestrator.operations.routes import add_routes
        from orchestrator.routing.dispatcher import Dispatcher
        from orchestrator.routing.timeouts import Timeouts
        from workers.api.client import WorkerClient

        node = _prepare_process("router")
        config = with_secrets(config, os.environ)
        self._url = url_of(config.host, config.port, node)
        endpoint = f"{node}:{config.port}"
        application = _application(config)
        self._directory = Directory(application, model_key(config))
        config = await asyncio.to_thread(with_commit, config, application)
        credentials = await asyncio.to_thread(cluster_credentials, config, application)
        self._dispatcher = Dispatcher(
            max_requests=config.max_requests,
            pools=config.pools,
            endpoint=endpoint,
            timeouts=Timeouts(missed_polls=config.missed_polls, replacement=config.replacement_seconds),
            connect=partial(WorkerClient, credentials=credentials),
        )
        self._metrics = RouterMetrics(replica_id())
        metrics_port = await self._metrics.listen()
        app = await asyncio.to_thread(create_app, self._dispatcher, config.api(), routers=self._metrics.page)
        self._inspector = Inspector(credentials, self._metrics.page, self._dispatcher.slow_workers)
        scaler = make_scaler(config, application, gpus)
        add_routes(app, config.served_model_name or config.model, self._inspector, scaler)
        self._leads = False
        self._planner = asyncio.create_task(scaler.run(self._inspector.overview, leads=lambda: self._leads))
        self._follower = asyncio.create_task(self._follow(endpoint))
        self._member = await asyncio.to_thread(
            self._directory.join, "router", str(os.getpid()), endpoint, metrics_port
        )
        # The kernel would let both listen, and spread the callers over the two. Checked after joining, so
        # that of two that start together at least one sees the other.
        if others := await asyncio.to_thread(self._directory.others_at, endpoint):
            raise ConfigError(f"the application {min(others)} listens on {endpoint}; choose another port")
        self._http = HttpServer(app, config.host, config.port, config.drain_seconds)
        if config.slots:
            await wait_until_routable(lambda: self._dispatcher.ready, config.start_seconds)

    async def url_if_ready(self) -> str | None:
        return self._url if self._dispatcher.ready else None

    async def check_health(self) -> None:
        self._http.check_health()

    async def __del__(self) -> None:
        if hasattr(self, "_http"):
            await asyncio.gather(asyncio.to_thread(self._directory.leave, self._member), self._http.stop())
            self._follower.cancel()
            self._planner.cancel()
            self._metrics.close()
            await self._dispatcher.close()
            await asyncio.to_thread(tracing.stop)

    async def _follow(self, endpoint: str) -> None:
        while True:
            try:
                members = await asyncio.to_thread(self._directory.members)
                self._metrics.ports = [m.metrics_port for m in members if m.address == endpoint]
                workers = {member.id: member.address for member in members if member.role != "router"}
                self._inspector.workers = workers
                first = min(((m.address, m.id) for m in members if m.role == "router"), default=None)
                self._leads = first == (endpoint, str(os.getpid()))
                await self._dispatcher.follow(workers, [m.address for m in members if m.role == "router"])
            except Exception as error:
                log.warning("Cannot follow the list of workers, so keeping the last one: %r", error)
            await asyncio.sleep(FOLLOW_SECONDS)


def _application(config: Config) -> str:
    """The name of this replica's application. A Serve config gives it outside the settings."""
    name = serve.get_replica_context().app_name
    if "name" in config.model_fields_set and config.name != name:
        raise ConfigError(f"name is {config.name!r} in the args of the application {name!r}; remove it there")
    return name


def _prepare_process(role: str) -> str:
    """Returns the node's address."""
    keep_replica_log_open()
    _show_logs()
    leave_shared_folders()
    if tracing.is_requested(os.environ):
        from transfer.rpc.otel import OtlpExporter  # Slow to import.

        tracing.start(OtlpExporter(f"baton-{role}", os.environ))
    node: str = ray.util.get_node_ip_address()
    if node == "127.0.0.1":
        keep_replica_on_loopback()
    return node


def _show_logs() -> None:
    """Ray passes a replica's standard error to the terminal and the dashboard."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    for package in ("orchestrator", "workers", "transfer"):
        logger = logging.getLogger(package)
        logger.setLevel(logging.INFO)
        logger.handlers = [handler]
        logger.propagate = False
