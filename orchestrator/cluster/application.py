"""The Serve application. A Serve config imports it as `orchestrator.cluster.application:build`."""

import math
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve

from orchestrator.cluster.environment import REPLICA
from orchestrator.cluster.replicas import RouterReplica, WorkerReplica
from orchestrator.config.settings import Config
from orchestrator.config.sources import config_from_args

HEALTH_CHECK_SECONDS = 30
STOP_SECONDS = 5
"""What a replica may take to stop after its drain, before Serve kills it."""


def build(args: dict[str, Any]) -> serve.Application:
    """`args` has the keys of a config file."""
    return bind(config_from_args(args))


def bind(config: Config) -> serve.Application:
    gpus, threads = shares(config, ray.cluster_resources())
    config = with_gpu_share(config, gpus)
    pools = [
        deployment(WorkerReplica, role, count, config, gpus).bind(config, role, threads)
        for role, count in config.pools.items()
    ]
    return deployment(RouterReplica, "router", config.routers, config, 0).bind(config, gpus, *pools)


def shares(config: Config, resources: Mapping[str, float]) -> tuple[float, int]:
    """The GPUs and the CPU threads of each worker, in a cluster with these resources."""
    workers = config.prefill + config.decode
    threads = config.threads or max(1, int(resources.get("CPU", 1)) // workers)
    if config.gpus_per_worker is not None:
        return config.gpus_per_worker, threads
    ranks = config.ranks
    # With slots, an autoscaler may add the nodes that have GPUs only once a worker asks for them.
    if config.device == "cpu" or not (resources.get("GPU") or (config.slots and ranks > 1)):
        return 0, threads
    if ranks > 1:
        return ranks, threads
    # Rounded down, since Ray counts in ten-thousandths and the shares of one GPU must fit it.
    return math.floor(1000 / math.ceil(workers / resources["GPU"])) / 1000, threads


def with_gpu_share(config: Config, gpus: float) -> Config:
    """Tell the engines of a shared GPU, whose memory Ray does not divide."""
    if not 0 < gpus < 1:
        return config
    update: dict[str, Any] = {"gpus_per_worker": gpus}
    if config.engine == "vllm":  # Left alone, the first vLLM would take nearly all of the memory.
        update["vllm_options"] = {
            "gpu_memory_utilization": round(0.9 * gpus, 3),
            **(config.vllm_options or {}),
        }
    return config.model_copy(update=update)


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
