"""The Serve application. A Serve config imports it as `orchestrator.cluster.application:build`."""

import os
from typing import Any

import ray
from ray import serve

from orchestrator.cluster.empty_pool import starting_empty
from orchestrator.cluster.environment import replica_environment
from orchestrator.cluster.launcher import PRELOADED
from orchestrator.cluster.replicas import RouterReplica, WorkerReplica
from orchestrator.cluster.resources import with_gpu_share, worker_gpus, worker_threads
from orchestrator.config.errors import ConfigError
from orchestrator.config.growth import why_no_prefill
from orchestrator.config.settings import Config
from orchestrator.config.sources import config_from_args

HEALTH_CHECK_SECONDS = 30
MAX_FAILED_STARTS = 1_000_000
SURGE_PERCENT = 20
STOP_SECONDS = 5
"""What a replica may take to stop after its drain, before Serve kills it."""


def build(args: dict[str, Any]) -> serve.Application:
    """`args` has the keys of a config file."""
    config = config_from_args(args)
    if config.prefill_cores:
        raise ConfigError("prefill_cores needs the Ray that baton serve starts; remove it from the args")
    # With a user_config, even an empty one, the routers replace the changes of an earlier deployment.
    return bind(config, user_config={})


def bind(config: Config, user_config: dict[str, Any] | None = None) -> serve.Application:
    resources = ray.cluster_resources()
    gpus = worker_gpus(config, resources)
    threads = {role: worker_threads(config, role, resources) for role in config.pools}
    if not config.prefill and not why_no_prefill(config):
        grown = config.model_copy(update={"prefill": 1})
        gpus["prefill"] = worker_gpus(grown, resources)["prefill"]
        threads["prefill"] = worker_threads(grown, "prefill", resources)
    pools = [
        deployment(WorkerReplica, role, config.pools.get(role, 0), config, gpus[role]).bind(
            with_gpu_share(config, role, gpus[role]), role, threads[role]
        )
        for role in gpus
    ]
    router = deployment(RouterReplica, "router", config.routers, config, 0)
    return router.options(user_config=user_config).bind(config, gpus, *pools)


def preloaded_module(config: Config) -> str | None:
    """What an embedded Ray imports once for all workers. Other engines set variables before they import."""
    return "torch" if config.engine == "torch" and config.device != "cuda" else None


def deployment(replica: type, name: str, count: int, config: Config, gpus: float) -> serve.Deployment:
    slot = {f"baton-{name}": 1} if config.slots else {}
    variables = replica_environment(os.environ)
    # A worker with GPUs imports torch only once Ray has set CUDA_VISIBLE_DEVICES.
    if replica is WorkerReplica and not gpus and (module := preloaded_module(config)):
        variables[PRELOADED] = module
    declared: serve.Deployment = serve.deployment(
        replica,
        name=name,
        num_replicas=count or None,
        autoscaling_config=None if count else starting_empty(),
        # Cores are shared, not reserved, so that any number of replicas can start.
        ray_actor_options={
            "num_cpus": 0,
            "num_gpus": gpus,
            "resources": slot,
            "runtime_env": {"env_vars": variables},
        },
        # That leaves the limit to RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT, which the chart lifts.
        max_constructor_retry_count=MAX_FAILED_STARTS,
        # In a rolling change, a replica serves until its successor does, unless it holds what that needs.
        max_surge_percent=0 if gpus or slot else SURGE_PERCENT,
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
