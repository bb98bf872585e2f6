"""The gauges that Kubernetes' inference gateway reads, under vLLM's names, which are in its protocol.

It does not add samples up, so each gauge has one.
"""

import re

from orchestrator.routing.backend import Load

_QUEUED = re.compile(rb"^baton_requests_queued\{.*\} (\S+)$", re.MULTILINE)


def gateway_gauges(load: Load, routers: bytes) -> bytes:
    """`routers` is the Prometheus text of the routers on this port."""
    queued = sum(map(float, _QUEUED.findall(routers)))
    gauges = (
        (
            "num_requests_waiting",
            "Requests in the routers' queue or waiting on a worker.",
            queued + load.waiting,
        ),
        ("num_requests_running", "Sequences that run on the decode workers.", load.running),
        (
            "kv_cache_usage_perc",
            "The share of the decode workers' pages in use, from 0 to 1.",
            load.cache_use,
        ),
    )
    return "".join(
        f"# HELP vllm:{name} {meaning}\n# TYPE vllm:{name} gauge\nvllm:{name} {float(value)}\n"
        for name, meaning, value in gauges
    ).encode()
