"""What a worker says about itself."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from transfer.pages.pool import PageCounts
from workers.api.cache_events import CacheEvents
from workers.api.tier_status import TierStatus
from workers.api.work import Work


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    """The worker's incarnation: a restarted worker has a new one."""
    role: str
    pid: int
    fingerprint: str
    """Workers can exchange pages if this is equal."""
    max_length: int
    running: int
    waiting: int
    pages: PageCounts
    healthy: bool
    draining: bool
    """The worker finishes what it has, and should get nothing new."""
    metrics: str = ""
    """Prometheus text, where asked for. Every sample has a `worker` label."""
    cache: CacheEvents | None = None
    """What has changed since this client last asked, if the engine tells."""
    health_problem: str = ""
    work: Work = field(default_factory=Work)
    """Since the worker's start."""
    first_answers: Sequence[bytes] = ()
    """To each probe, for its peers to read. Empty if it runs none."""
    wrong: bool = False
    """It is not healthy because probes have shown that it computes wrongly."""
    cache_epoch: int = 0
    """The highest that a router has told it."""
    features: frozenset[str] = frozenset()
    """The later fields of a request that it honours."""
    answer_fingerprint: str = ""
    """Workers give the same answers if this is equal, whatever their pages. Empty from older releases."""
    max_sequences: int = 0
    step_tokens: int = 0
    """The most in one step. With 0 in these two, routers keep no request waiting for it."""
    min_handoff_tokens: int = 0
    owed_tokens: int = 0
    """The prompt tokens that it has yet to compute."""
    needs_handoff: bool = False
    """It cannot compute a prompt, keeps no prefix, and hands no pages on."""
    refused_features: frozenset[str] = frozenset()
    """Those that its engine cannot honour, in any release."""
    tiers: Sequence[TierStatus] = ()
    tier_events: Mapping[str, CacheEvents] = field(default_factory=dict)
    """As `cache`, for each tier."""

    def can_continue(self, other: "WorkerStatus") -> bool:
        """Whether this worker may go on with an answer that `other` began."""
        if self.answer_fingerprint and other.answer_fingerprint:
            return self.answer_fingerprint == other.answer_fingerprint
        return self.fingerprint == other.fingerprint


@dataclass(frozen=True)
class PeerAnswers:
    id: str
    first_answers: Sequence[bytes]


@dataclass(frozen=True)
class Introduction:
    """What a router tells a worker of the others. protos/worker.proto documents the fields."""

    peers: Sequence[PeerAnswers]
    sources: Sequence[str] = ()
    sinks: int = 0
    cache_epoch: int = 0


def new_worker_id(role: str) -> str:
    return f"{role}-{uuid.uuid4().hex[:16]}"


def role_of(worker_id: str) -> str:
    """For a worker that does not answer."""
    return worker_id.partition("-")[0]
