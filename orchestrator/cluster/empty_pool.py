"""A pool that starts with no workers. Serve refuses `num_replicas=0`, but lets an autoscaled deployment start
there, and its API for scaling sets such a deployment's size like any other's."""

from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

_NO_LIMIT = 1_000_000


def keep_size(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    return context.target_num_replicas, {}


def starting_empty() -> AutoscalingConfig:
    policy = AutoscalingPolicy(policy_function=keep_size)
    return AutoscalingConfig(initial_replicas=0, min_replicas=0, max_replicas=_NO_LIMIT, policy=policy)
