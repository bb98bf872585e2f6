"""The Serve application. A Serve config imports it as `orchestrator.cluster.application:build`."""

from typing import Any

import ray
from ray import serve

from orchestrator.cluster.environment import REPLICA
from orchestrator.cluster.replicas import RouterReplica, WorkerReplica
from orchestrator.cluster.resources import with_gpu_share, worker_gpus, worker_threads
from orchestrator.config.settings import Config
from orchestrator.config.sources import config_from_args

HEALTH_CHECK_SECONDS = 30
MAX_FAILED_STARTS = 1_000_000
STOP_SECONDS = 5
"""What a replica may take to stop after its drain, before Serve kills it."""


def build(args: dict[str, Any]) -> serve.Application:
    """`args` has the keys of a config file."""
    return bind(config_from_args(args))


def bind(config: Config) -> serve.Application:
    resources = ray.cluster_resources()
    gpus = worker_gpus(config, resources)
    pools = [
        deployment(WorkerReplica, role, count, config, gpus[role]).bind(
            with_gpu_share(config, role, gpus[role]), role, worker_threads(config, role, resources)
        )
        for role, count in config.pools.items()
    ]
    return deployment(RouterReplica, "router", config.routers, config, 0).bind(config, gpus, *pools)


def deployment(replica: type, name: str, count: int, config: Config, gpus: float) -> serve.Deployment:
    slot = {f"baton-{name}": 1} if config.slots else {}
    declared: serve.Deployment = serve.deployment(
        replica,
        name=name,
        num_replicas=count,
        # Cores are shared, not reserved, so that any number of replicas can start.
        ray_actor_options={
            "num_cpus": 0,
            "num_gpus": gpus,
            "resources": slot,
            "runtime_env": {"env_vars": REPLICA},
        },
        # That leaves the limit to RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT, which the chart lifts.
        max_constructor_retry_count=MAX_FAILED_STARTS,
        health_check_period_s=2,
        health_check_timeout_s=HEALTH_CHECK_SECONDS,
        graceful_shutdown_wait_loop_s=0.05,
        graceful_shutdown_timeout_s=config.drain_seconds + STOP_SECONDS,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
    if gpus > 1:
        # The ranks are the replica's child processes, so their GPUs are one bundle on its node.
        return declared.options(
            placement_group_bundles=[{"GPU": gpus, **slot}], placement_group_strategy="STRICT_PACK"
        )
    return declared
