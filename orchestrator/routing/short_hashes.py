"""A prompt's short hashes, by which a router looks it up in the workers' caches."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from transfer.pages.prefix import Prefix
from workers.api.cache_events import hash_spacing, shorten

ShortHashes = Sequence[tuple[int, int]]
"""A length and its short hash, shortest first."""

SLICE_TOKENS = 8192
"""The most that is hashed without a pause for the event loop."""


def short_hashes_by_slice(tokens: Sequence[int], salt: bytes) -> Iterator[ShortHashes]:
    prefix, length = Prefix((), salt), 0
    for start in range(0, len(tokens), SLICE_TOKENS):
        prefix.tokens.extend(tokens[start : start + SLICE_TOKENS])
        hashes = []
        while (following := length + hash_spacing(length)) <= len(prefix):
            length = following
            hashes.append((length, shorten(prefix.hash(length))))
        yield hashes


def short_hashes(tokens: Sequence[int], salt: bytes) -> ShortHashes:
    return [short_hash for hashes in short_hashes_by_slice(tokens, salt) for short_hash in hashes]


def hash_near_end(hashes: ShortHashes, length: int, tokens: int) -> int | None:
    """The first short hash that covers at least half of the last `tokens` of a prompt."""
    at = bisect_left(hashes, (length - tokens // 2, 0))
    return hashes[at][1] if at < len(hashes) else None
