"""Whose request it is."""

import hashlib
import hmac
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Caller:
    tenant: str = ""
    """The key's name, which is safe to show. Empty where no key is needed."""
    digest: bytes = field(default=b"", repr=False)
    max_requests: int | None = None
    tokens_per_minute: int | None = None
    priority: int | None = None
    """The most urgent that its requests may have, and that of those which name none."""

    def salt(self, cache_salt: bytes) -> bytes:
        """The salt of this caller's pages. It is keyed, so no `cache_salt` can lead to another key's."""
        return hmac.digest(self.digest, cache_salt, "sha256") if self.digest else cache_salt

    def priority_and_rank(self, asked: int | None) -> tuple[int, int]:
        """Among its own requests, and among all. Only a key with a priority is ranked by it."""
        if self.priority is None:
            return asked or 0, 0
        allowed = self.priority if asked is None else max(asked, self.priority)
        return allowed, allowed


def digest_of(key: str) -> bytes:
    """Keys are looked up by this, so the time that takes gives away neither a key's text nor its length."""
    return hashlib.sha256(key.encode()).digest()
