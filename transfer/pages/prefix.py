"""Names for the prefixes of a token sequence."""

from array import array
from collections.abc import Iterable
from hashlib import blake2b

_LINK_TOKENS = 256


class Prefix:
    """A sequence's tokens, which may be appended to, and a hash for each of its prefixes.

    The hashes key the prefix cache, where a collision would serve one user's state to another, so they are
    cryptographic. They do not depend on the layout.
    """

    def __init__(self, tokens: Iterable[int], salt: bytes = b"") -> None:
        self.tokens = array("I", tokens)
        self.salt = salt
        self._chain = [blake2b(salt, digest_size=16).digest()]

    def __len__(self) -> int:
        return len(self.tokens)

    def hash(self, length: int) -> bytes:
        """The hash of the salt and the first `length` tokens."""
        if not 0 <= length <= len(self.tokens):
            raise IndexError(f"no prefix of {length} tokens in a sequence of {len(self.tokens)}")
        link = length // _LINK_TOKENS
        while len(self._chain) <= link:
            self._chain.append(self._extend(len(self._chain) - 1, len(self._chain) * _LINK_TOKENS))
        return self._extend(link, length)

    def _extend(self, link: int, end: int) -> bytes:
        tokens = self.tokens[link * _LINK_TOKENS : end].tobytes()
        return blake2b(self._chain[link] + tokens, digest_size=16).digest()
