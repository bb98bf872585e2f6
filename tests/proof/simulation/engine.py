"""An engine with the real scheduler, paging and pools, around a model that checks every page that it reads.

A page holds the salt and the tokens up to its end. The device runs behind the engine, as a GPU does.
"""

import asyncio
from dataclasses import dataclass
from functools import cache
from zlib import crc32

from tests.proof.violation import Invariant, Violation
from transfer.layout import Layout, Plane, Role
from transfer.pages import PrefillJob, Progress
from transfer.prefix import Prefix
from workers.request import Finish, Output, Request
from workers.torch_engine.paging import Paging, step_span
from workers.torch_engine.scheduler import Scheduler
from workers.torch_engine.sequence import Claim, Entry, Sequence

MAX_LENGTH = 16


class Model:
    def __init__(self, *planes):
        self.layout = Layout(planes)
        object.__setattr__(self.layout, "manifest", cache(self.layout.manifest))
        self.sizes = {plane.name: MAX_LENGTH // plane.page_tokens for plane in planes}
        self.pages = cache(self._pages)

    def _pages(self, start, end):
        """What a step reads and what it writes, as (plane, index, tokens that the page then holds)."""
        reads, writes = [], []
        for plane in self.layout.planes:
            before, after = (n if plane.slides else n - n % plane.ratio for n in (start, end))
            reads += [(plane.name, i, plane.page_end(i, before)) for i in plane.span(start)]
            for i in step_span(plane, start, end):
                if (valid := plane.page_end(i, after)) > before:
                    writes.append((plane.name, i, valid))
        return reads, writes


_KV, _INDEX_K = Plane("kv", Role.KV, 4, 1, ""), Plane("index_k", Role.INDEX_K, 4, 1, "", ratio=2)
MODELS = Model(_KV, _INDEX_K), Model(_KV, _INDEX_K, Plane("window", Role.WINDOW, 2, 1, "", lookback=2))


def next_token(tokens):
    return crc32(bytes(tokens)) & 0xFF


@dataclass(eq=False, kw_only=True)
class _Sequence(Sequence):
    order: Request | PrefillJob


class Engine:
    max_length = MAX_LENGTH
    least_computed = 0

    def __init__(self, worker, model, room, chunk_tokens):
        self.layout, self._model, self._worker = model.layout, model, worker
        sizes = {plane: int(size * room) for plane, size in model.sizes.items()}
        self.paging = Paging(self.layout, sizes, self._wake)
        self.pins = self.paging.pools
        self.memory = {plane: [b"nothing"] * size for plane, size in sizes.items()}
        self.emit = None
        self._scheduler = Scheduler(self.paging, chunk_tokens, max_sequences=8)
        self._sequences = {}
        self._stepping = False
        self._device_free = 0.0

    def queue(self, callback, *arguments):
        """Work for the device, which runs it in order."""
        worker = self._worker
        self._device_free = max(self._device_free, worker.loop.now) + worker.chance.delay()
        worker.at(self._device_free, callback, *arguments)

    def add(self, request, committed=None):
        sequence = self._sequences[request.id] = _Sequence(request.id, _prefix(request), order=request)
        if committed:
            self._scheduler.adopt(sequence, committed)
        else:
            self._scheduler.enqueue(sequence)
        self._wake()

    def prefill(self, job):
        sequence = self._sequences[job.id] = _Sequence(job.id, job.prefix, is_job=True, order=job)
        self._scheduler.enqueue(sequence)
        self._wake()

    def cancel(self, id):
        if sequence := self._sequences.pop(id, None):
            self._scheduler.remove(sequence)
            self._wake()

    def uncached(self, request):
        entry = Entry(request.id, _prefix(request))
        return len(entry.prefix) - 1 - self.paging.hit(entry, len(entry.prefix) - 1)

    async def reserve(self, request):
        granted = asyncio.Event()
        claim = Claim(request.id, _prefix(request), on_grant=granted.set)
        self._scheduler.enqueue(claim)
        self._wake()
        try:
            await granted.wait()
        except asyncio.CancelledError:
            if claim.reservation:
                self._scheduler.release(claim.reservation)
            else:
                self._scheduler.remove(claim)
            self._wake()
            raise
        return claim.reservation

    def quarantine(self, reservation):
        self._scheduler.quarantine(reservation)
        self._wake()

    def release(self, reservation):
        self._scheduler.release(reservation)
        self._wake()

    def _wake(self):
        scheduler = self._scheduler
        if scheduler.line:
            scheduler.grant()
        if not self._stepping and (scheduler.line or scheduler.running):
            self._stepping = True
            self._worker.at(self._worker.loop.now, self._begin_step)

    def _begin_step(self):
        plan = self._scheduler.plan()
        if not (plan.work or plan.cached or plan.refused):
            self._stepping = False
            return
        kernels = []
        for sequence, end in plan.work.items():
            (reads, writes), tables = self._model.pages(sequence.computed, end), sequence.tables
            text = (sequence.prefix.salt or b"-") + bytes(sequence.prefix.tokens.tolist())
            reads = [(plane, tables[plane][index], text[: valid + 1]) for plane, index, valid in reads]
            writes = [(plane, tables[plane][index], text[: valid + 1]) for plane, index, valid in writes]
            kernels.append((sequence.id, reads, writes))
        self.queue(self._compute, kernels)
        self._worker.soon(self._end_step, plan)

    def _compute(self, kernels):
        memory = self.memory
        for id, reads, writes in kernels:
            for plane, page, right in reads:
                if (found := memory[plane][page]) != right:
                    where = f"{plane} page {page} on {self._worker.id}"
                    raise Violation(Invariant.BYTES, f"{id} finds {found} in {where}, not {right}")
            for plane, page, value in writes:
                memory[plane][page] = value

    def _end_step(self, plan):
        self._scheduler.finish()
        for sequence in (*plan.refused, *plan.cached, *plan.work):
            if self._sequences.get(sequence.id) is not sequence:
                continue
            if sequence.is_job:
                self._report(sequence, refused=sequence in plan.refused)
            elif not sequence.remaining:
                self._sample(sequence)
        if self._scheduler.line or self._scheduler.running:
            self._begin_step()
        else:
            self._stepping = False

    def _report(self, sequence, refused):
        job = sequence.order
        if refused or self._worker.chance.strikes("job error"):
            self.cancel(job.id)
            job.on_failure("busy" if refused else "the step failed")
            return
        job.on_progress(Progress(sequence.computed, sequence.tables, sequence.cached_tokens))
        if not sequence.remaining:
            self.cancel(job.id)

    def _sample(self, sequence):
        request, tokens = sequence.order, sequence.prefix.tokens
        if self._worker.chance.strikes("step error"):
            output = Output(request.id, None, Finish.ERROR, error="the step failed")
        else:
            tokens.append(next_token(tokens.tolist()))
            done = len(tokens) - len(request.prompt) == request.max_tokens
            output = Output(request.id, tokens[-1], Finish.LENGTH if done else None)
        if output.finish:
            self.cancel(request.id)
        self.emit([output])


def _prefix(request):
    return Prefix([*request.prompt, *request.generated], request.salt)
