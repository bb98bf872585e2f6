"""What a router tells operators of its workers: the body of `/status`, and pools that do not match."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from orchestrator.routing.connection import WorkerConnection
from orchestrator.routing.policy import RoutingPolicy, WorkerPool
from orchestrator.routing.readiness import listing_order, state_and_reason, unready
from workers.api.status import WorkerStatus
from workers.api.tier_status import tiers_as_json

log = logging.getLogger(__name__)

_SHOWN = ("id", "role", "pid", "running", "waiting", "pages")


async def status_report(workers: Iterable[WorkerConnection], slow: Mapping[str, str]) -> dict[str, Any]:
    answers = sorted(await asyncio.gather(*(worker.ask_if_ready() for worker in workers)), key=listing_order)

    def row(status: WorkerStatus) -> dict[str, Any]:
        values = asdict(status)
        return (
            {key: values[key] for key in _SHOWN}
            | state_and_reason(status, slow)
            | tiers_as_json(status.tiers)
        )

    return {
        "workers": [row(each) for each in answers if isinstance(each, WorkerStatus) and not unready(each)],
        "unready": [each.as_json() for each in map(unready, answers) if each],
    }


class FingerprintCheck:
    """A decode worker is offered only sources of its own fingerprint, so no handshake names a mismatch."""

    def __init__(self, policy: RoutingPolicy) -> None:
        self._policy = policy
        self._warned: set[tuple[str, str]] = set()

    def warn_of_mismatches(self) -> None:
        decode, prefill = _by_fingerprint(self._policy.decode), _by_fingerprint(self._policy.prefill)
        pairs = {(ours, theirs) for ours in decode.keys() - prefill.keys() for theirs in prefill}
        for ours, theirs in sorted(pairs - self._warned):
            log.warning(
                "No prefill worker has the fingerprint of %s, which can get no handoff. "
                "That of %s is another; `baton doctor` names the difference.",
                ", ".join(sorted(decode[ours])),
                ", ".join(sorted(prefill[theirs])),
            )
        self._warned |= pairs


def _by_fingerprint(pool: WorkerPool) -> dict[str, list[str]]:
    workers: dict[str, list[str]] = {}
    for worker, candidate in pool.members.items():
        workers.setdefault(candidate.status.fingerprint, []).append(worker)
    return workers
