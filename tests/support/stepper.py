"""Drives a model without the engine, and gives the logits of every position.

Every page that is not a sequence's own holds NaN, and a sliding page is lost as soon as its plane allows.
"""

import random

import torch
from safetensors.torch import load_file

from tests.support.deepseek import read_config
from workers.engines.torch.batch import Batch, Chunk, Table
from workers.engines.torch.kernels import library
from workers.engines.torch.models import model_class
from workers.engines.torch.options import ModelOptions

_NAN = 0xFF  # in float32, bfloat16, float16 and fp8 alike


class Stepper:
    def __init__(self, folder, dtype=torch.float32, device="cpu", **options):
        config, self.device = read_config(folder), torch.device(device)
        kernels = library.load() if device == "cpu" else None
        options = ModelOptions(dtype, self.device, kernels=kernels, **options)
        weights = {name: w for file in folder.glob("*.safetensors") for name, w in load_file(file).items()}
        architecture = model_class(config["model_type"])
        self.layout, self.model = architecture.layout(config, options), architecture(config, weights, options)

    @torch.inference_mode()
    def logits(self, sequences, sizes=(1 << 30,), seed=0):
        """Run the sequences side by side, each step taking one of `sizes` tokens of each."""
        rng, planes = random.Random(seed), self.layout.planes
        pages = {p.name: 1 + sum(len(tokens) // p.page_tokens + 1 for tokens in sequences) for p in planes}
        self._cache = {
            p.name: torch.full((pages[p.name], p.page_bytes), _NAN, dtype=torch.uint8, device=self.device)
            for p in planes
        }
        self._free = {name: rng.sample(range(1, size), size - 1) for name, size in pages.items()}
        held = [{p.name: {} for p in planes} for _ in sequences]
        done, results = [0] * len(sequences), [[] for _ in sequences]
        while running := [n for n, tokens in enumerate(sequences) if done[n] < len(tokens)]:
            rng.shuffle(running)
            pieces = [sequences[n][done[n] : done[n] + rng.choice(sizes)] for n in running]
            logits = self._step(pieces, [done[n] for n in running], [held[n] for n in running])
            for n, part in zip(running, logits.split([len(piece) for piece in pieces]), strict=True):
                results[n].append(part)
                done[n] += len(part)
        return [torch.cat(parts).cpu() for parts in results]

    def _step(self, pieces, starts, held):
        chunks, rows = [], []
        for number, (piece, start) in enumerate(zip(pieces, starts, strict=True)):
            chunks.append(Chunk(len(rows), start, len(piece)))
            rows += [(token, start + offset, number) for offset, token in enumerate(piece)]
        tables = {plane.name: self._table(plane, chunks, held) for plane in self.layout.planes}
        batch = Batch(*self._tensor(rows).T.contiguous(), chunks, tables, self._tensor(range(len(rows))))
        return self.model.forward(batch, self._cache)

    def _table(self, plane, chunks, held):
        pool, lists, firsts = self._cache[plane.name], [], []
        for chunk, tables in zip(chunks, held, strict=True):
            table, end = tables[plane.name], chunk.start + chunk.length
            kept = plane.span(chunk.start)
            new = range(chunk.start // plane.page_tokens, (end - 1) // plane.page_tokens + 1)
            wanted = sorted({*kept, *(new if plane.slides else plane.span(end))})
            for index in table.keys() - set(kept):
                pool[table[index]] = _NAN
                self._free[plane.name].insert(0, table.pop(index))
            for index in set(wanted) - table.keys():
                table[index] = self._free[plane.name].pop()
                pool[table[index]] = 0
            lists.append([table[index] for index in wanted])
            firsts.append(min(wanted, default=0))
        width = max(1, *map(len, lists))
        pages = self._tensor([row + [0] * (width - len(row)) for row in lists]).flatten()
        first, lengths = self._tensor(firsts), self._tensor([*map(len, lists)])
        return Table(pages, self._tensor(range(0, len(pages), width)) - first, first, first + lengths)

    def _tensor(self, values):
        return torch.tensor(values, dtype=torch.int64, device=self.device)
