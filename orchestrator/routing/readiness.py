"""Whether a worker takes requests and, if not, why: as `/status`, `baton status` and the page say it."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from workers.api.client import WorkerClient, WorkerUnreachable
from workers.api.status import WorkerStatus, role_of


class WorkerState(StrEnum):
    READY = "ready"
    SLOW = "slow"
    """Ready, but chosen only where no other worker will do."""
    STARTING = "starting"
    LEAVING = "leaving"
    UNHEALTHY = "unhealthy"
    UNRESPONSIVE = "unresponsive"
    UNREACHABLE = "unreachable"


@dataclass(frozen=True)
class Unready:
    id: str
    state: WorkerState
    reason: str

    @property
    def role(self) -> str:
        return role_of(self.id)

    def as_json(self) -> dict[str, str]:
        return {"id": self.id, "role": self.role, "state": self.state, "reason": self.reason}


async def ask_status(
    worker_id: str, client: WorkerClient, seconds: float, *, metrics: bool
) -> WorkerStatus | Unready:
    """`Unready` only if there is no answer."""
    try:
        async with asyncio.timeout(seconds):
            status = await client.status(metrics=metrics)
    except TimeoutError:
        return Unready(worker_id, WorkerState.UNRESPONSIVE, f"it did not answer within {seconds:g} s")
    except WorkerUnreachable as error:
        return Unready(worker_id, WorkerState.UNREACHABLE, str(error))
    if status.id != worker_id:
        return Unready(worker_id, WorkerState.UNREACHABLE, f"worker {status.id} now listens at its address")
    return status


def leaving(worker_id: str) -> Unready:
    return Unready(worker_id, WorkerState.LEAVING, "it finishes what it has, and gets nothing new")


def unready(answer: WorkerStatus | Unready) -> Unready | None:
    """None for a worker that takes requests."""
    if isinstance(answer, Unready):
        return answer
    if not answer.healthy:
        reason = answer.health_problem or "it reports that it is unhealthy"
        return Unready(answer.id, WorkerState.UNHEALTHY, reason)
    return leaving(answer.id) if answer.draining else None


def state_and_reason(status: WorkerStatus, slow: Mapping[str, str]) -> dict[str, str]:
    """`slow` has the reason for each slow worker."""
    if found := unready(status):
        return {"state": found.state, "reason": found.reason}
    state = WorkerState.SLOW if status.id in slow else WorkerState.READY
    return {"state": state, "reason": slow.get(status.id, "")}


def listing_order(worker: WorkerStatus | Unready) -> tuple[bool, str]:
    return worker.role != "prefill", worker.id
