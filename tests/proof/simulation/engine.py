"""The serving engine, around a model that checks every page that it reads.

A page holds the salt and the tokens up to its end. The device runs behind the engine, as a GPU does.
"""

import asyncio
from dataclasses import replace
from functools import cache, partial
from zlib import crc32

from tests.proof.simulation.chance import DELAY
from tests.proof.simulation.device import PAGE_BYTES, page_of
from tests.proof.violation import Invariant, Violation
from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.reservations import JobFailure
from workers.api.request import Finish, Output
from workers.engines.base.sequence import State
from workers.engines.torch.paging import step_span
from workers.engines.torch.stepping import SteppingEngine

MAX_LENGTH = 16
_FLIPPED_IN_USE = page_of(b"flipped in use")
"""A kernel may read it, and gives the right bytes all the same. Who has read it is noted."""


class EngineCrash(Exception):
    """The one exception that a worker may log."""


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


_KV, _INDEX_K = (
    Plane("kv", Role.KV, 4, PAGE_BYTES, ""),
    Plane("index_k", Role.INDEX_K, 4, PAGE_BYTES, "", ratio=2),
)
MODELS = (
    Model(_KV, _INDEX_K),
    Model(_KV, _INDEX_K, Plane("window", Role.WINDOW, 2, PAGE_BYTES, "", lookback=2)),
)


def next_token(tokens):
    return crc32(bytes(tokens)) & 0xFF


def _pages(tables):
    return {(plane, page) for plane, table in tables.items() for page in table.values()}


def _result(future):
    """`asyncio.wrap_future` for one that ends on this thread."""
    result = asyncio.get_running_loop().create_future()
    future.add_done_callback(lambda _: result.done() or result.set_result(future.result()))
    return result


class Guesser:
    """Stands in for `PromptLookup`. It is wrong about every third token or so."""

    def __init__(self, tokens):
        self._tokens = tokens

    def guesses(self):
        tokens = list(self._tokens)
        while True:
            right = next_token(tokens)
            tokens.append(right ^ (right % 3 == 0))
            yield tokens[-1], 1.0


def _accepted(tokens, part):
    """The drafts that sampling will accept."""
    for token in part.tokens[len(part.tokens) - part.drafts :]:
        if token != next_token(tokens):
            return
        tokens = [*tokens, token]
        yield token


class Engine(SteppingEngine):
    speculate = 0

    def __init__(self, worker, device, config):
        cluster, sizes = worker.cluster, {plane: len(pages) for plane, pages in device.memory.items()}
        super().__init__(cluster.model.layout, sizes, MAX_LENGTH, 256, config, device, self.speculate)
        self._worker, self._device, self._model = worker, device, cluster.model
        self._chance, self._outcomes = cluster.chance, cluster.outcomes
        self.identity, device.pools = {"dtype": "float32", "deterministic": "True"}, self.pins
        self._integrity.discard = partial(self._note_damage, self._integrity.discard)
        self._read_damage = {}
        """For each sequence, the damaged pages from which it has had tokens."""
        self.computes_wrongly = False
        """It shows only in logprobs, so that every answer's tokens can still be checked."""

    def add(self, request, committed=None):
        self._outcomes["resumed in mid-answer"] += bool(request.generated)
        if committed:
            self._outcomes["move committed"] += request.moved
            self._outcomes["handoff after a prefix hit"] += any(committed.reservation.hits.values())
        super().add(request, committed)

    def keep(self, request, committed):
        self._outcomes["fetch committed"] += 1
        super().keep(request, committed)

    def prefill(self, job):
        super().prefill(replace(job, on_progress=partial(self._report_or_fail, job)))

    def _report_or_fail(self, job, progress):
        if self._chance.strikes("job error"):
            job.on_failure(JobFailure("the step failed"))
        else:
            job.on_progress(progress)

    def refuse_oversized(self):
        before = len(self._table.sequences)
        super().refuse_oversized()
        self._outcomes["refused for quarantine"] += before - len(self._table.sequences)

    async def _step(self):
        if self._scheduler.running and self._chance.strikes("engine crash"):
            raise EngineCrash
        quiet = self._chance.may_strike("damage at rest") and self._device.idle and not self.seals.busy
        if quiet and (pages := self._at_rest()) and self._chance.strikes("damage at rest"):
            plane, page = self._chance.pick(pages)
            self._device.memory[plane][page] = page_of(b"flipped")
        quiet = self._chance.may_strike("damage in use") and self._device.idle and not self.seals.busy
        if quiet and (pages := self._in_use()) and self._chance.strikes("damage in use"):
            plane, page = self._chance.pick(pages)
            self._device.memory[plane][page] = _FLIPPED_IN_USE
            # As a sink's report would. Few schedules have a second request that hits it in time.
            if self._chance.pick((False, True)):
                asyncio.get_running_loop().call_later(self._chance.delay(), self.recheck, {plane: [page]})
        return await super()._step()

    def _doubt(self, sequence):
        request = sequence.request
        self._outcomes["resumed onto damage"] += bool(request and request.generated and not sequence.answered)
        super()._doubt(sequence)

    def _in_use(self):
        cached = {(plane, page) for plane, pool in self.pins.items() for page in pool._key_of}
        held = {page for each in self._scheduler.running if each.request for page in _pages(each.tables)}
        return sorted(cached & held)

    def _note_damage(self, discard, damaged, sequences):
        found = {(plane, page) for plane, pages in damaged.items() for page in pages}
        for sequence, read in self._read_damage.items():
            if sequence.state is State.DECODING and not sequence.is_probe and read & found:
                self._worker.cluster.known_wrong.add(sequence.id.partition(".")[0])
        return discard(damaged, sequences)

    def _at_rest(self):
        """The pages that have left their writer, and that no running sequence has begun to read."""
        scheduler = self._scheduler
        cached = {(plane, page) for plane, pool in self.pins.items() for page in pool._key_of}
        kept = {page for sequence in scheduler._set_aside for page in _pages(sequence.tables)}
        used = (_pages(sequence.tables) - _pages(sequence.unchecked) for sequence in scheduler.running)
        return sorted((cached | kept).difference(*used))

    async def _check(self, pages):
        before = self.stats().damaged_pages
        await super()._check(pages)
        self._outcomes["damage at rest found"] += self.stats().damaged_pages > before

    async def _compute(self, work):
        kernels, outputs, leaving = [], [], self._worker.leaving
        for sequence, part in work.items():
            (reads, writes), tables = self._model.pages(part.start, part.end), part.tables
            tokens = sequence.prefix.tokens.tolist()
            accepted = list(_accepted(tokens, part))
            rejected = part.drafts - len(accepted)
            text = (sequence.prefix.salt or b"-") + bytes(tokens + accepted)
            kept = self._model.pages(part.start, part.end - rejected)[1]
            stale = [
                (plane, tables[plane][index], page_of(b"rejected"))
                for plane, index, _ in writes
                if index not in self._model.layout[plane].span(part.start)
            ]
            reads = [
                (plane, tables[plane][index], page_of(text[: valid + 1])) for plane, index, valid in reads
            ]
            writes = (stale if rejected else []) + [
                (plane, tables[plane][index], page_of(text[: valid + 1])) for plane, index, valid in kept
            ]
            if part.intact and not await _result(part.intact):
                kernels.append((sequence.id, [], [(*where, page_of(b"spoiled")) for *where, _ in writes]))
                continue
            kernels.append((sequence.id, reads, writes))
            for plane, page, _ in reads if sequence.state is State.DECODING else ():
                if self._device.memory[plane][page] == _FLIPPED_IN_USE and self.pins[plane].key(page):
                    self._read_damage.setdefault(sequence, set()).add((plane, page))
            if part.sampler and self._chance.strikes("step error"):
                outputs.append(Output(sequence.id, None, Finish.ERROR, error="the step failed"))
            elif part.sampler:
                outputs += map(part.sampler.accept, accepted)
                outputs.append(output := part.sampler.accept(next_token(tokens + accepted)))
                self._outcomes.update(["draft accepted"] * len(accepted) + ["draft rejected"] * rejected)
                if sequence.is_probe:
                    output.logprob = -output.token - self.computes_wrongly
                # Only now has the worker a sequence to move.
                elif not (output.finish or self._worker.leaving) and self._chance.strikes("drain"):
                    self._worker.cluster.drain(self._worker)
        self._device.queue(self._run_kernels, kernels)
        if leaving:
            await asyncio.sleep(3 * DELAY)  # Or most answers would end before the order to move them.
        return await self._device.soon(list, outputs)

    async def _matcher(self, request):
        raise NotImplementedError("simulated requests have no grammars")

    def _run_kernels(self, kernels):
        memory = self._device.memory
        for id, reads, writes in kernels:
            for plane, page, right in reads:
                if (found := memory[plane][page]) not in (right, _FLIPPED_IN_USE):
                    where = f"{plane} page {page} on {self._worker.id}"
                    raise Violation(
                        Invariant.BYTES, f"{id} finds {found.rstrip()} in {where}, not {right.rstrip()}"
                    )
            for plane, page, value in writes:
                memory[plane][page] = value
