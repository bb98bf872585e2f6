"""A prompt's marks, by which a router looks it up in the workers' caches."""

from collections.abc import Iterator, Sequence

from transfer.pages.prefix import Prefix
from workers.api.cache_events import mark_of, mark_spacing

Marks = Sequence[tuple[int, int]]
"""A length and its mark, shortest first."""

SLICE_TOKENS = 8192
"""The most that is hashed without a pause for the event loop."""


def mark_slices(tokens: Sequence[int], salt: bytes) -> Iterator[Marks]:
    prefix, length = Prefix((), salt), 0
    for start in range(0, len(tokens), SLICE_TOKENS):
        prefix.tokens.extend(tokens[start : start + SLICE_TOKENS])
        marks = []
        while (following := length + mark_spacing(length)) <= len(prefix):
            length = following
            marks.append((length, mark_of(prefix.hash(length))))
        yield marks


def marks_of(tokens: Sequence[int], salt: bytes) -> Marks:
    return [mark for marks in mark_slices(tokens, salt) for mark in marks]
