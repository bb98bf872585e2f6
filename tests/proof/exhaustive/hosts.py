"""The two workers of the small world: the real machines and page pools, wired as the drivers wire them.

A host holds only bookkeeping. Its methods return what is to happen outside it, and `world` sees to that.
"""

from typing import NamedTuple

from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import PrefillJob, Progress
from transfer.protocol.handshake import Greeting, Mismatch
from transfer.protocol.messages import Cause
from transfer.protocol.sink import Deliver, Fail, Quarantine, Release
from transfer.protocol.source import Compute, StopComputing
from workers.engines.torch.paging import Paging
from workers.engines.torch.sequence import PagedSequence


class _Shared(Layout):
    def __reduce__(self):
        return "LAYOUT"


LAYOUT = _Shared((Plane("kv", Role.KV, 2, 1, ""), Plane("index_k", Role.INDEX_K, 4, 1, "")))
CHUNK_TOKENS = 2
ATTEMPTS = 2
"""Handoffs for a request, whatever ended them, before the sink computes it."""


class Kernel(NamedTuple):
    """Work for a device's queue."""

    writes: tuple[tuple[tuple[str, int], str], ...]


def contents(prefix, length, tables, weights="", start=0):
    """What the pages of `length` tokens should hold, by plane and page: such as `kv(ab)`."""
    text = bytes(prefix.tokens.tolist()).decode()
    return tuple(
        ((name, page), f"{weights}{name}({text[:end]})")
        for name, table in tables.items()
        for index, page in table.items()
        if (end := LAYOUT[name].page_end(index, length)) > max(start, index * LAYOUT[name].page_tokens)
    )


def _ignore():
    pass


class _Host:
    def __init__(self, machines, name, sizes, weights=""):
        self.name, self.weights = name, weights
        self.paging = Paging(LAYOUT, sizes, _ignore)
        self.paging.pools = {plane: machines.pool(size, _ignore) for plane, size in sizes.items()}

    @property
    def greeting(self):
        return Greeting(self.name, {"weights": self.weights})

    def _missing(self):
        return {name: n for name, pool in self.paging.pools.items() if (n := pool.size - pool.available)}


class SourceView(NamedTuple):
    name: str
    weights: str
    leases: tuple
    jobs: tuple
    missing: dict


class SourceHost(_Host):
    def __init__(self, machines, name, sizes, weights, peer_share):
        super().__init__(machines, name, sizes, weights)
        self.machine = machines.source(self.greeting, LAYOUT, self.paging.pools, peer_share)
        self.jobs = {}

    def view(self):
        return SourceView(
            self.name, self.weights, tuple(self.machine.leases), tuple(self.jobs), self._missing()
        )

    def call(self, method, *arguments):
        effects = []
        for command in getattr(self.machine, method)(*arguments):
            match command:
                case Compute(lease, prefix):
                    self.jobs[lease] = PagedSequence(
                        "", prefix, job=PrefillJob("", prefix, 0, _ignore, _ignore)
                    )
                case StopComputing(lease):
                    self.paging.release(self.jobs.pop(lease).tables)
                case _:
                    effects.append(command)
        return effects

    def compute(self, lease):
        """Queue a job's next chunk, and report it before the device has run it. None if pages lack."""
        job = self.jobs[lease]
        if not job.tables and not self.paging.admit(job, CHUNK_TOKENS, spare=0):
            return None
        start, end = job.computed, min(job.computed + CHUNK_TOKENS, len(job.prefix))
        kernel = Kernel(contents(job.prefix, end, job.tables, self.weights, start))
        self.paging.advance(job, end)
        effects = [kernel, *self.call("computed", lease, Progress(end, job.tables, 0))]
        if not job.remaining:
            self.paging.release(self.jobs.pop(lease).tables)
        return effects


class SinkView(NamedTuple):
    name: str
    unfinished: dict
    waiting: tuple
    leases: dict
    """The request of each handoff that has not failed."""
    live: dict
    """For each committed request, what its pages should hold."""
    owners: dict
    """The generation of each page that is held."""
    missing: dict


class SinkHost(_Host):
    def __init__(self, machines, name, sizes, prompts):
        super().__init__(machines, name, sizes)
        self.machine = machines.sink(name, LAYOUT)
        self.agree = machines.agree
        self.terms = None
        self.prompts = dict(prompts)
        self.failures = dict.fromkeys(self.prompts, 0)
        self.pulls, self.live = {}, {}
        self.begun = name.endswith("'")
        """Until one has begun, here or before a restart, the requests differ only in name: A goes first."""

    def view(self):
        busy = {*self.pulls.values(), *self.live}
        waiting = tuple(request for request in self.prompts if request not in busy)
        return SinkView(
            self.name,
            self.prompts,
            waiting if self.begun else waiting[:1],
            self.pulls,
            {request: contents(s.prefix, s.computed, s.tables) for request, s in self.live.items()},
            {
                (name, page): pool.generations([page])[0]
                for name, pool in self.paging.pools.items()
                for page in range(pool.size)
                if pool.is_held(page)
            },
            self._missing(),
        )

    def start(self, request, source, weights):
        """Make the request's next attempt, or compute it here if none is left. None if pages lack."""
        self.begun = True
        pull = self.failures[request] < ATTEMPTS
        if pull and self.terms is None:
            try:
                self.terms = self.agree(sink=self.greeting, source=Greeting(source, {"weights": weights}))
            except Mismatch:
                self.failures[request] = ATTEMPTS
                return []
        prefix = Prefix(list(self.prompts[request].encode()))
        reservation = self.paging.reserve(PagedSequence(request, prefix), 0)
        if reservation is None:
            return None
        if not pull:
            kernel = Kernel(contents(reservation.prefix, reservation.length, reservation.empty))
            self._adopt(reservation)
            return [kernel, *self.finish(request)]
        lease, commands = self.machine.open(self.terms, reservation)
        self.pulls[lease] = request
        return self._run(commands)

    def finish(self, request):
        """Queue the kernel for the last token, and free the pages without waiting for it."""
        sequence = self.live.pop(request)
        kernel = Kernel(
            contents(sequence.prefix, len(sequence.prefix), sequence.tables, "", sequence.computed)
        )
        self.paging.release(sequence.tables)
        del self.prompts[request], self.failures[request]
        return [kernel]

    def cancel(self, lease):
        request = self.pulls[lease]
        effects = self.call("abort", lease, Cause.CANCELLED)
        del self.prompts[request], self.failures[request]
        return effects

    def call(self, method, *arguments):
        return self._run(getattr(self.machine, method)(*arguments))

    def _run(self, commands):
        effects = []
        for command in commands:
            match command:
                case Deliver(lease, committed):
                    self.failures[self.pulls.pop(lease)] = 0
                    self._adopt(committed.reservation)
                case Fail(lease, cause):
                    self.failures[self.pulls.pop(lease)] += 1
                    if cause in (Cause.MISMATCH, Cause.SILENT):
                        self.terms = None
                case Quarantine(_, reservation):
                    for name, table in reservation.empty.items():
                        self.paging.pools[name].quarantine(table.values())
                case Release(_, reservation):
                    self.paging.release(reservation.empty)
                    self.paging.release(reservation.hits)
                case _:
                    effects.append(command)
        return effects

    def _adopt(self, reservation):
        sequence = self.live[reservation.request_id] = PagedSequence("", reservation.prefix)
        self.paging.adopt(sequence, reservation)
