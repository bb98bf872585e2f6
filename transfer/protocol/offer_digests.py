"""Ties the digests of some pages to what those pages are meant to hold (guard 7)."""

from array import array
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from transfer.pages.layout import Plane
from transfer.pages.prefix import Prefix

Contents = Sequence[bytes]
"""For each shard, the content digests of some pages, end to end. Each covers its page's layers in order."""


def offer_digests(
    prefix: Prefix, length: int, plane: Plane, indexes: Sequence[int], contents: Contents
) -> list[int]:
    """One digest for each shard, of pages that hold the state of the first `length` tokens of `prefix`."""
    valid = plane.page_end(indexes[-1], length)
    meaning = prefix.hash(valid) + f"{plane.name}:{valid}:".encode() + array("I", indexes).tobytes()
    return [xxh3_64_intdigest(meaning + content, seed=shard) for shard, content in enumerate(contents)]
