"""Seals the pages that enter the prefix cache, checks those that leave it, and traces what damage reached."""

from collections.abc import Iterable, Mapping

from transfer.pages.layout import Layout, PageTable, PageTables
from transfer.pages.pool import PagePool
from transfer.pages.seals import Pages, Seals
from workers.engines.base.sequence import State
from workers.engines.torch.sequence import PagedSequence


class Integrity:
    def __init__(self, layout: Layout, pools: Mapping[str, PagePool], seals: Seals) -> None:
        self._layout = layout
        self._pools = pools
        self._seals = seals
        self._root_tokens = min(plane.page_tokens for plane in layout.planes)
        self._origins: dict[str, dict[int, tuple[bytes, int]]] = {name: {} for name in pools}
        """For each cached page, the key of its sequence's first tokens, and the length at which it ends."""

    def taken(self, sequence: PagedSequence, plane: str, pages: PageTable) -> None:
        """A sequence has got these from the cache."""
        sequence.unchecked.setdefault(plane, {}).update(pages)

    def published(self, sequence: PagedSequence, plane: str, pages: PageTable) -> None:
        root, page_tokens = sequence.key(self._root_tokens), self._layout[plane].page_tokens
        self._origins[plane].update((page, (root, (i + 1) * page_tokens)) for i, page in pages.items())
        self._seals.add(plane, list(pages.values()))

    def due(self, ends: Mapping[PagedSequence, int]) -> Pages:
        """The pages to check before anything that a step computes up to these lengths is used."""
        # Once a job's sink has committed, no damage that is found here can stop its answer.
        due = all_pages(each for each, end in ends.items() if each.reported and end == len(each.prefix))
        for sequence in ends:
            while sequence.unchecked:
                plane, pages = sequence.unchecked.popitem()
                table = sequence.tables[plane]
                due.setdefault(plane, []).extend(page for i, page in pages.items() if table.get(i) == page)
        return due

    def discard(self, damaged: Pages, sequences: Iterable[PagedSequence]) -> list[PagedSequence]:
        """Evict damaged pages and all that may follow from them. Returns who has given tokens from any."""
        keys: dict[bytes, int] = {}
        limits: dict[bytes, int] = {}
        for plane, pages in damaged.items():
            for page in pages:
                if (key := self._pools[plane].key(page)) is not None:
                    root, end = self._origins[plane][page]
                    keys[key], limits[root] = end, min(end, limits.get(root, end))
                    self._pools[plane].evict(page)
        # Pages do not name their parents, so the other branches of the same first tokens go too.
        for plane, pool in self._pools.items():
            for page, (root, end) in self._origins[plane].items():
                if end > limits.get(root, end) and pool.key(page) is not None:
                    pool.evict(page)
        readers, sets = [], {plane: set(pages) for plane, pages in damaged.items()}
        for sequence in sequences:
            tables = _held(sequence)
            holds = [
                (index + 1) * self._layout[plane].page_tokens
                for plane, pages in sets.items()
                for index, page in tables.get(plane, {}).items()
                if page in pages
            ]
            # A sliding page may have been read, and dropped since.
            follows = [
                end for k, end in keys.items() if end <= len(sequence.prefix) and sequence.key(end) == k
            ]
            sequence.spoiled |= bool(holds or (follows and any(tables.values())))
            if any(end <= sequence.read_length for end in (*holds, *follows)):
                readers.append(sequence)
        self._seals.report(damaged)
        return readers


def all_pages(sequences: Iterable[PagedSequence]) -> dict[str, list[int]]:
    pages: dict[str, list[int]] = {}
    for sequence in sequences:
        for plane, table in sequence.tables.items():
            pages.setdefault(plane, []).extend(table.values())
    return pages


def _held(sequence: PagedSequence) -> PageTables:
    if sequence.state is State.RESERVED and sequence.reservation:
        return sequence.reservation.hits
    return sequence.tables
