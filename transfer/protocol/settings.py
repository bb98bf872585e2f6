"""The settings of a worker's side of handoffs."""

from dataclasses import dataclass
from typing import Literal

from transfer.rpc.credentials import THIS_PROCESS, Credentials

TransportChoice = Literal["auto", "nixl", "grpc"]


@dataclass(frozen=True)
class HandoffSettings:
    host: str = "127.0.0.1"
    """The address to listen on, at which peers reach this worker."""
    credentials: Credentials = THIS_PROCESS
    transport: TransportChoice = "auto"
    lease_seconds: float = 30.0
    """A source ends a lease whose sink has been silent for this long."""
    silence_seconds: float = 15.0
    """A sink gives up on a source that has been silent, or on a read that has hung, for this long."""
    quarantine_seconds: float = 180.0
    """A sink asks to be restarted when the reads of a failed handoff have not ended after this long.

    Longer than Serve takes to kill a stopped source, which ends those reads and costs its sinks nothing.
    """
    peer_share: float = 0.5
    """The part of a page pool that the handoffs with one peer may hold. One handoff is always allowed."""

    @property
    def heartbeat_seconds(self) -> float:
        return min(1.0, self.silence_seconds / 3)
