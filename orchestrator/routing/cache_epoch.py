"""Puts every worker's prefix cache out of reach, once a worker has been found to compute wrongly."""

from hashlib import sha256


class CacheEpoch:
    """A wrong worker's pages have good digests, and spread through handoffs and what is computed from them.

    So none is traced. Requests get new salts instead, which needs nothing of an engine and has no race
    with a handoff. Workers keep the highest number that a router has told them, for routers that come later.
    """

    def __init__(self) -> None:
        self.number = 0

    def advance(self) -> None:
        self.number += 1

    def hear(self, number: int) -> None:
        self.number = max(self.number, number)

    def salt(self, salt: bytes) -> bytes:
        return sha256(b"epoch %d " % self.number + salt).digest() if self.number else salt
