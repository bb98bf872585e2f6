"""What a router tells a worker of its peers, so that it can compare its answers to probes with theirs."""

from collections.abc import Callable
from heapq import nsmallest

from orchestrator.routing.policy import RoutingPolicy, WorkerPool
from workers.api.status import Introduction, PeerAnswers, WorkerStatus

POLLS_AN_INTRODUCTION = 5
_VOTERS_A_ROLE = 4


def introduction(
    worker: WorkerStatus, policy: RoutingPolicy, address_of: Callable[[str], str], cache_epoch: int
) -> Introduction:
    """Workers of one fingerprint all get the same voters, so that there is one majority at most."""

    def alike(pool: WorkerPool) -> dict[str, WorkerStatus]:
        return {
            id: each.status
            for id, each in pool.members.items()
            if (each.status.first_answers or each.status.needs_handoff)
            and each.status.fingerprint == worker.fingerprint
            and not each.late
        }

    prefill, decode = alike(policy.prefill), alike(policy.decode)
    peers = [
        PeerAnswers(id, pool[id].first_answers)
        for pool in (prefill, decode)
        for id in nsmallest(_VOTERS_A_ROLE, pool)
        if pool[id].first_answers
    ]
    if worker.id not in decode or not prefill:
        return Introduction(peers, cache_epoch=cache_epoch)
    # Each sink starts at another source.
    sources, first = sorted(prefill), sum(id < worker.id for id in decode) % len(prefill)
    addresses = list(map(address_of, sources[first:] + sources[:first]))
    return Introduction(peers, addresses, len(decode), cache_epoch)
