"""The serving engine, around a model that checks every page that it reads.

A page holds the salt and the tokens up to its end. The device runs behind the engine, as a GPU does.
"""

from functools import cache
from zlib import crc32

from tests.proof.violation import Invariant, Violation
from transfer.pages.layout import Layout, Plane, Role
from workers.api.config import EngineConfig
from workers.api.request import Finish, Output
from workers.engines.torch.paging import step_span
from workers.engines.torch.stepping import SteppingEngine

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


class Engine(SteppingEngine):
    def __init__(self, worker, model, room, chunk_tokens):
        sizes = {plane: int(size * room) for plane, size in model.sizes.items()}
        config = EngineConfig("", chunk_tokens=chunk_tokens, max_sequences=8)
        super().__init__(model.layout, sizes, MAX_LENGTH, 256, config)
        self._model, self._worker = model, worker
        self.memory = {plane: [b"nothing"] * size for plane, size in sizes.items()}
        self._device_free = 0.0

    def queue(self, callback, *arguments):
        """Work for the device, which runs it in order."""
        worker = self._worker
        self._device_free = max(self._device_free, worker.loop.now) + worker.chance.delay()
        worker.at(self._device_free, callback, *arguments)

    async def _compute(self, work):
        kernels, outputs = [], []
        for sequence, part in work.items():
            (reads, writes), tables = self._model.pages(part.start, part.end), part.tables
            tokens = sequence.prefix.tokens.tolist()
            text = (sequence.prefix.salt or b"-") + bytes(tokens)
            reads = [(plane, tables[plane][index], text[: valid + 1]) for plane, index, valid in reads]
            writes = [(plane, tables[plane][index], text[: valid + 1]) for plane, index, valid in writes]
            kernels.append((sequence.id, reads, writes))
            if part.sampler and self._worker.chance.strikes("step error"):
                outputs.append(Output(sequence.id, None, Finish.ERROR, error="the step failed"))
            elif part.sampler:
                outputs.append(part.sampler.accept(next_token(tokens)))
        self.queue(self._run_kernels, kernels)
        ended = self._worker.loop.create_future()
        self._worker.soon(ended.set_result, outputs)
        return await ended

    async def _matcher(self, grammar, generated):
        raise NotImplementedError("simulated requests have no grammars")

    def _run_kernels(self, kernels):
        memory = self.memory
        for id, reads, writes in kernels:
            for plane, page, right in reads:
                if (found := memory[plane][page]) != right:
                    where = f"{plane} page {page} on {self._worker.id}"
                    raise Violation(Invariant.BYTES, f"{id} finds {found} in {where}, not {right}")
            for plane, page, value in writes:
                memory[plane][page] = value
