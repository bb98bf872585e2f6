"""Divides a cluster's GPUs and cores among the workers."""

import math
from collections.abc import Mapping

from orchestrator.config.errors import ConfigError
from orchestrator.config.settings import Config
from workers.api.sglang_options import by_field

Resources = Mapping[str, float]


def worker_threads(config: Config, role: str, resources: Resources) -> int:
    """Each rank gets an equal share of the cores that its pool runs on."""
    cores, pools = int(resources.get("CPU", 1)), config.pools
    if reserved := config.prefill_cores:
        cores, pools = reserved if role == "prefill" else cores - reserved, {role: pools[role]}
    ranks = sum(count * config.ranks(pool) for pool, count in pools.items())
    return config.threads or max(1, cores * config.ranks(role) // ranks)


def worker_gpus(config: Config, resources: Resources) -> dict[str, float]:
    """For a worker of each pool. Those of one rank, unless told, share what the others leave."""
    # With slots, an autoscaler may add the nodes that have GPUs only once a worker asks for them.
    expected = config.slots and max(map(config.ranks, config.pools)) > 1
    on_gpus = config.device != "cpu" and (resources.get("GPU") or expected)
    gpus: dict[str, float] = {}
    for role in config.pools:
        if (given := config.pool_gpus(role)) is not None:
            gpus[role] = given
        elif not on_gpus or config.ranks(role) > 1:
            gpus[role] = config.ranks(role) if on_gpus else 0
    left = resources.get("GPU", 0) - sum(config.pools[role] * each for role, each in gpus.items())
    sharing = sum(count for role, count in config.pools.items() if role not in gpus)
    return {role: gpus[role] if role in gpus else _share(left, sharing) for role in config.pools}


def _share(gpus: float, workers: int) -> float:
    if gpus <= 0:
        return 1
    share = gpus / workers if gpus < 1 else 1 / math.ceil(workers / int(gpus))
    # Rounded down, since Ray counts in ten-thousandths and the shares of one GPU must fit it.
    return max(1, math.floor(round(1000 * share, 6))) / 1000


def check_gpus(config: Config, resources: Resources) -> None:
    """For a host that will get no more. Serve would wait for them until the start's deadline."""
    gpus, present = worker_gpus(config, resources), int(resources.get("GPU", 0))
    if config.device == "cuda" and not present:
        raise ConfigError("the device is set to cuda, but Ray finds no GPU; check the driver, or use cpu")
    if shortage := gpu_shortage(config.pools, gpus, resources):
        raise ConfigError(
            f"{shortage}; start fewer workers, give each fewer GPUs, or check CUDA_VISIBLE_DEVICES"
        )


def gpu_shortage(sizes: Mapping[str, int], gpus: Mapping[str, float], resources: Resources) -> str | None:
    """For pools of these sizes, whose workers take so many `gpus` each."""
    present = int(resources.get("GPU", 0))
    if (needed := _packed([gpus[role] for role, count in sizes.items() for _ in range(count)])) <= present:
        return None
    pools = " and ".join(f"{count} x {gpus[role]:g} for {role}" for role, count in sizes.items() if count)
    return f"the workers need {needed} GPUs ({pools}), but Ray finds {present}"


def _packed(workers: list[float]) -> int:
    """The GPUs that these demands take. A share cannot span two."""
    loads: list[float] = []
    for share in sorted((each for each in workers if 0 < each < 1), reverse=True):
        fitting = (number for number, load in enumerate(loads) if round(load + share, 4) <= 1)
        if (number := next(fitting, None)) is None:
            loads.append(share)
        else:
            loads[number] += share
    return len(loads) + sum(map(int, workers))


def with_gpu_share(config: Config, role: str, gpus: float) -> Config:
    """Tell a pool's engines of a shared GPU, whose memory Ray does not divide."""
    if not 0 < gpus < 1:
        return config
    update: dict[str, object] = {f"{role}_gpus_per_worker": gpus}
    if config.engine == "vllm":  # Left alone, the first vLLM would take nearly all of the memory.
        update["vllm_options"] = {
            "gpu_memory_utilization": round(0.9 * gpus, 3),
            **(config.vllm_options or {}),
        }
    elif config.engine == "sglang":
        # SGLang takes this share of the memory that is free as it starts, which is all at the most.
        given = by_field(config.sglang_options)
        update["sglang_options"] = {"mem_fraction_static": round(0.8 * gpus, 3), **given}
    return config.model_copy(update=update)
