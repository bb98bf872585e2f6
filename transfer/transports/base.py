"""What a sink needs of a transport."""

from collections.abc import Sequence
from typing import Protocol

from transfer.protocol.messages import Offer


class ReadFailed(Exception):
    """The read is over, and writes no more. Its pages may hold anything."""


class Transport(Protocol):
    """Carries pages from one shard of a source to the same shard of this sink."""

    async def read(self, offer: Offer, pages: Sequence[int]) -> None:
        """Copy an offer into `pages`. Returns or raises only when no more bytes can land. Never cancel it."""

    async def close(self) -> None:
        """Reads in flight end in their own time."""
