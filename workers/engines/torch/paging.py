"""Gives sequences their pages in every plane of a layout, and keeps the prefix cache."""

from collections.abc import Callable, Collection, Iterable, Mapping

from transfer.pages.layout import Layout, PageTable, PageTables, Plane
from transfer.pages.pool import PageCounts, PagePool
from transfer.pages.reservations import Reservation
from workers.api.cache_events import Journal
from workers.engines.torch.sequence import PagedSequence


def step_span(plane: Plane, start: int, end: int) -> range:
    """The pages that computing tokens `start` to `end` reads or writes."""
    if not plane.slides:
        return plane.span(end)
    before = plane.span(start)
    return range(before.start if before else start // plane.page_tokens, -(-end // plane.page_tokens))


def fresh_span(plane: Plane, start: int, end: int) -> range:
    """The part of `step_span` that holds nothing yet."""
    span = step_span(plane, start, end)
    return range(max(span.start, plane.span(start).stop), span.stop)


Listener = Callable[[PagedSequence, str, PageTable], None]
"""Is told of some pages of a sequence in one plane."""


def _ignore(*_: object) -> None:
    pass


def most_pages(plane: Plane, length: int, chunk: int) -> int:
    """The most that a sequence holds at once on its way to `length` tokens, in steps of up to `chunk`."""
    whole = -(-length // plane.page_tokens)
    if plane.lookback is None:
        return whole
    # Its present span, that of its last resume point, and a step's.
    span = -(-(plane.lookback + plane.ratio) // plane.page_tokens) + 1
    return min(whole, 2 * span + -(-chunk // plane.page_tokens) + 1)


class Paging:
    on_take: Listener = staticmethod(_ignore)
    """Pages from the cache, which the sequence's next step will read."""
    on_publish: Listener = staticmethod(_ignore)

    def __init__(self, layout: Layout, sizes: Mapping[str, int], on_unpin: Callable[[], None]) -> None:
        self.layout = layout
        self.journal = Journal()
        # One plane speaks for all: the finest of those that keep every page.
        self._reporting = min(layout.planes, key=lambda plane: (plane.slides, plane.page_tokens))
        self.pools = {
            plane.name: PagePool(sizes[plane.name], on_unpin, self.journal.evict)
            if plane is self._reporting
            else PagePool(sizes[plane.name], on_unpin)
            for plane in layout.planes
        }
        self._shared = dict.fromkeys(self.pools, 0)
        """How often a page has been published or taken from the cache. Each time may spare another a page."""

    def counts(self) -> PageCounts:
        return sum((pool.counts() for pool in self.pools.values()), PageCounts())

    def has_pins(self, besides: Collection[PageTables]) -> bool:
        """Whether a lease pins any page outside these tables."""
        return any(
            pool.pinned - {page for tables in besides for page in tables[name].values()}
            for name, pool in self.pools.items()
        )

    def hit(self, sequence: PagedSequence, limit: int) -> int:
        """The last resume point, up to `limit`, for which every plane's pages are cached."""
        if sequence.scores_prompt:
            return 0
        for plane in self.layout.planes:
            if not plane.slides:
                limit = min(limit, len(self._leading(sequence, plane, limit)) * plane.page_tokens)
        sliding = [plane for plane in self.layout.planes if plane.slides]
        for point in range(self.layout.resume_point(limit), 0, -self.layout.resume_tokens):
            if all(
                self._find(sequence, plane, i) is not None for plane in sliding for i in plane.span(point)
            ):
                return point
        return 0

    def pages_at(self, sequence: PagedSequence, point: int) -> dict[str, PageTable]:
        """The cached pages of a resume point."""
        return {p.name: self._found(sequence, p, p.span(point), point) for p in self.layout.planes}

    def admit(self, sequence: PagedSequence, chunk: int, spare: int) -> bool:
        """Take a prefix hit and the append-only pages of all known tokens, if `spare` pages stay over.

        Sliding pages come step by step, but those for a first chunk of `chunk` tokens must be there.
        """
        if self._still_short(sequence, spare):
            return False
        length = len(sequence.prefix)
        hit = self.hit(sequence, length if sequence.job else length - 1)
        tables, empty = {}, {}
        for plane in self.layout.planes:
            tables[plane.name] = self._found(sequence, plane, plane.span(hit), hit)
            empty[plane.name] = fresh_span(plane, hit, min(length, hit + chunk) if plane.slides else length)
        if not self._hold(sequence, tables, {name: len(span) for name, span in empty.items()}, spare):
            return False
        for plane in self.layout.planes:
            if hit:
                self.on_take(sequence, plane.name, tables[plane.name])
            if not plane.slides:
                tables[plane.name] |= self._allocate(plane.name, empty[plane.name])
        sequence.tables, sequence.computed = tables, hit
        sequence.resume_points.add(hit)
        return True

    def lend(self, job: PagedSequence, stopped: Iterable[PagedSequence]) -> bool:
        """Give a job all of its pages, if they are cached or are those of a sequence that has stopped.

        Nothing is computed from them here, so the sink's check against their seals is the only one needed.
        """
        length = len(job.prefix)
        twins = (
            other for other in stopped if other.computed == length and other.tables and not other.spoiled
        )
        if twin := next((other for other in twins if other.key(length) == job.key(length)), None):
            # Neither will write again, so even partial pages can be shared.
            job.tables = {name: dict(table) for name, table in twin.tables.items()}
        elif self.layout.resume_point(length) == length and self.hit(job, length) == length:
            job.tables = self.pages_at(job, length)
        else:
            return False
        for name, pool in self.pools.items():
            pool.hold(job.tables[name].values())
            self._shared[name] += len(job.tables[name])
        job.computed = job.cached_tokens = length
        job.resume_points.add(length)
        return True

    def reserve(self, sequence: PagedSequence, spare: int, chunk: int = 0) -> Reservation | None:
        """Take the pages of all but the last token, if `spare` pages stay over.

        A load from a tier ends earlier. For the tokens after it, the rules of `admit` hold.
        """
        if self._still_short(sequence, spare):
            return None
        known = len(sequence.prefix)
        length = sequence.load_length or known - 1
        manifest, hits, lacking = self.layout.manifest(length), {}, {}
        needed = dict.fromkeys(self.pools, 0)
        for plane in self.layout.planes:
            wanted = manifest[plane.name]
            found = (
                self._found(sequence, plane, wanted, length)
                if plane.slides
                else self._leading(sequence, plane, length)
            )
            hits[plane.name], lacking[plane.name] = found, [i for i in wanted if i not in found]
            if sequence.load_length and plane.slides:
                needed[plane.name] += len(fresh_span(plane, length, min(known, length + chunk)))
            elif sequence.load_length:
                lacking[plane.name] += fresh_span(plane, length, known)
            needed[plane.name] += len(lacking[plane.name])
        if not self._hold(sequence, hits, needed, spare):
            return None
        empty = {name: self._allocate(name, indexes) for name, indexes in lacking.items()}
        return Reservation(sequence.id, sequence.prefix, length, hits, empty)

    def adopt(self, sequence: PagedSequence, reservation: Reservation) -> None:
        """Give a sequence the pages of a committed reservation, which only now may be cached."""
        sequence.tables = {name: hits | reservation.empty[name] for name, hits in reservation.hits.items()}
        sequence.computed = reservation.length
        for plane in self.layout.planes:
            if hits := reservation.hits[plane.name]:
                self.on_take(sequence, plane.name, hits)
            full = reservation.length // plane.page_tokens
            self._publish(sequence, plane, [index for index in reservation.empty[plane.name] if index < full])

    def extend(self, sequence: PagedSequence, end: int) -> bool:
        """Take what a sequence lacks to compute up to `end`: all of it, or nothing."""
        lacking = {}
        for plane in self.layout.planes:
            table = sequence.tables[plane.name]
            if indexes := [i for i in fresh_span(plane, sequence.computed, end) if i not in table]:
                if len(indexes) > self.pools[plane.name].available:
                    return False
                lacking[plane.name] = indexes
        for name, indexes in lacking.items():
            sequence.tables[name] |= self._allocate(name, indexes)
        return True

    def advance(self, sequence: PagedSequence, end: int) -> None:
        """Move a sequence on to `end`: cache the pages that filled, and drop those that slid out."""
        start, sequence.computed = sequence.computed, end
        manifest = None
        for plane in self.layout.planes:
            if filled := range(start // plane.page_tokens, end // plane.page_tokens):
                self._publish(sequence, plane, filled)
            if plane.slides:
                manifest = manifest or self.layout.manifest(end)
                table = sequence.tables[plane.name]
                for index in table.keys() - manifest[plane.name]:
                    useful = any(index in plane.span(point) for point in sequence.resume_points)
                    self.pools[plane.name].release([table.pop(index)], evict_first=not useful)

    def retract(self, sequence: PagedSequence, written: int) -> None:
        """After `advance`: give back the pages that only rejected drafts, up to `written`, have used."""
        for plane in self.layout.planes:
            if not plane.slides:
                table = sequence.tables[plane.name]
                self.pools[plane.name].release(map(table.pop, fresh_span(plane, sequence.computed, written)))

    def release(self, tables: PageTables) -> None:
        for name, table in tables.items():
            self.pools[name].release(table[index] for index in sorted(table, reverse=True))

    def _find(self, sequence: PagedSequence, plane: Plane, index: int) -> int | None:
        return self.pools[plane.name].find(sequence.key((index + 1) * plane.page_tokens))

    def _found(self, sequence: PagedSequence, plane: Plane, indexes: Iterable[int], length: int) -> PageTable:
        full = (index for index in indexes if index < length // plane.page_tokens)
        return {index: page for index in full if (page := self._find(sequence, plane, index)) is not None}

    def _leading(self, sequence: PagedSequence, plane: Plane, length: int) -> PageTable:
        table: PageTable = {}
        for index in range(length // plane.page_tokens):
            if (page := self._find(sequence, plane, index)) is None:
                break
            table[index] = page
        return table

    def _hold(self, sequence: PagedSequence, hits: PageTables, needed: Mapping[str, int], spare: int) -> bool:
        """Hold cached pages, if each pool then still has the `needed` number available, and `spare` more."""
        for name, pool in self.pools.items():
            taken = needed[name] + sum(not pool.is_held(page) for page in hits[name].values())
            if pool.available - spare < taken:
                sequence.awaited = name, taken + self._shared[name]
                return False
        sequence.awaited = None
        for name, pool in self.pools.items():
            pool.hold(hits[name].values())
            self._shared[name] += len(hits[name])
        return True

    def _still_short(self, sequence: PagedSequence, spare: int) -> bool:
        """Whether too little has changed since `_hold` failed. Looking a long prompt up again is costly."""
        if sequence.awaited is None:
            return False
        name, supply = sequence.awaited
        return self.pools[name].available - spare + self._shared[name] < supply

    def _allocate(self, name: str, indexes: Collection[int]) -> PageTable:
        return dict(zip(indexes, self.pools[name].allocate(len(indexes)), strict=True))

    def _publish(self, sequence: PagedSequence, plane: Plane, indexes: Iterable[int]) -> None:
        if sequence.is_probe:
            return
        table, pool = sequence.tables[plane.name], self.pools[plane.name]
        own: PageTable = {}
        twins: PageTable = {}
        for index in indexes:
            length = (index + 1) * plane.page_tokens
            page = pool.publish(table[index], sequence.key(length))
            (own if page == table[index] else twins)[index] = page
            if plane is self._reporting:
                self.journal.store(sequence.key(length), length)
        self._shared[plane.name] += len(own) + len(twins)
        if own:
            self.on_publish(sequence, plane.name, own)
        if twins:
            table |= twins
            self.on_take(sequence, plane.name, twins)
