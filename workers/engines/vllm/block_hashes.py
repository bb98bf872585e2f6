"""The keys of vLLM's prefix cache, at a small part of the cost of its own hasher.

V4 has blocks of 4 tokens, and vLLM would pickle and hash each on the worker's event loop. Here a key is the
hash of the tokens up to a recent *link*, followed by the tokens since then as they are.
"""

from array import array
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

_LINK_TOKENS = 32
_HASH_BYTES = 16
_TOKEN_BYTES = array("I").itemsize


@dataclass(frozen=True)
class BlockHasher:
    """Two keys are equal only if their salts are, and all tokens up to `lookahead` past their blocks."""

    block_tokens: int
    lookahead: int = 0
    """A drafter's state at a block's end depends on this many further tokens."""

    @classmethod
    def for_pool(cls, pool: Any) -> "BlockHasher":
        # vLLM 0.32 has no lookahead. It drops a hit's last block instead.
        return cls(pool.hash_block_size, getattr(pool, "num_hash_lookahead_tokens", 0))

    def __call__(self, request: Any) -> list[bytes]:
        """The keys that a request of vLLM's has yet to get."""
        known, block = request.block_hashes, self.block_tokens
        done = len(known) * block
        if done + block + self.lookahead > request.num_tokens:
            return []
        link = -(-_LINK_TOKENS // block) * block
        if known:
            start, chain = (done - 1) // link * link, known[-1][:_HASH_BYTES]
        else:
            start, chain = 0, _hash((request.cache_salt or "").encode())
        data = array("I", request.all_token_ids[start:]).tobytes()
        link_bytes, block_bytes = link * _TOKEN_BYTES, block * _TOKEN_BYTES
        ahead = self.lookahead * _TOKEN_BYTES
        ends = [_HASH_BYTES + end + ahead for end in range(block_bytes, link_bytes + 1, block_bytes)]
        keys: list[bytes] = []
        for offset in range(0, len(data), link_bytes):
            text = chain + data[offset : offset + link_bytes + ahead]
            keys += [text[:end] for end in ends]
            chain = _hash(text[: _HASH_BYTES + link_bytes])
        return keys[(done - start) // block : (request.num_tokens - self.lookahead - start) // block]


def _hash(data: bytes) -> bytes:
    """Cryptographic, since a collision would serve one user's state to another."""
    return blake2b(data, digest_size=_HASH_BYTES).digest()
