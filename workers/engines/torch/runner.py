"""Loads a model and runs its steps. All tensor work of the engine is here or below, on the model's thread."""

import json
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import accumulate

import torch
from xxhash import xxh3_128_hexdigest

from transfer.pages.layout import PageTables
from transfer.pages.store import PageStore
from workers.api.config import EngineConfig
from workers.api.request import Output
from workers.checkpoint.files import Checkpoint, CheckpointError
from workers.engines.base.sampler import Sampler, sample
from workers.engines.base.tensors import to_device
from workers.engines.torch import hardware
from workers.engines.torch.batch import Batch, Chunk
from workers.engines.torch.kernels import library
from workers.engines.torch.models import model_class
from workers.engines.torch.page_tables import TableBuffer
from workers.engines.torch.paging import fresh_span, step_span
from workers.engines.torch.scoring import PromptScorer
from workers.engines.torch.servable import check_fits
from workers.engines.torch.weights import Weights

_IRRELEVANT_KEYS = {"_name_or_path", "transformers_version"}


@dataclass(frozen=True)
class ChunkInput:
    """One sequence's part in a step. Nothing changes its tables while the step runs."""

    tokens: Sequence[int]
    start: int
    tables: PageTables
    sampler: Sampler | None = None
    """Set if a token is to be sampled after these."""
    intact: Future[bool] | None = None
    """Set while pages are checked beside the step. If it ends false, the sampler must stay as it is."""
    scorer: PromptScorer | None = None
    drafts: int = 0
    """How many of the last tokens are guesses. The sampler goes on for as long as it draws those."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Runner:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        torch.set_num_threads(config.threads)
        self.options = options = hardware.model_options(config, checkpoint)
        context = config.max_length or checkpoint.max_length
        if context > checkpoint.max_length:
            raise CheckpointError(
                f"max_length {context} is past the model's {checkpoint.max_length}; lower it"
            )
        weights = Weights(checkpoint)
        memory = hardware.memory(options.device, config.gpu_share)
        check_fits(checkpoint, hardware.weight_bytes(weights, options), memory)
        architecture = model_class(checkpoint.model_type)
        try:
            self.layout = architecture.layout(checkpoint.config, options)
            self.model = architecture(checkpoint.config, weights, options)
        except KeyError as error:
            raise CheckpointError(f"{checkpoint.name} lacks {error}; download or save it again") from error
        except IndexError as error:
            raise CheckpointError(
                f"{checkpoint.name} fails to run ({error}); check its config.json"
            ) from error

        hardware.return_freed_memory()
        tokens = hardware.cache_tokens(self.layout, config, options.device, context)
        self.max_length = min(context, tokens)
        self.sizes = hardware.pool_sizes(self.layout, tokens, config)
        self.store = PageStore.allocate(self.layout, self.sizes, options.device)
        self._cache = {name: segment for name, (segment,) in self.store.segments.items()}
        self._tables = {plane.name: TableBuffer(plane, options.device) for plane in self.layout.planes}
        settings = {key: value for key, value in checkpoint.config.items() if key not in _IRRELEVANT_KEYS}
        self.identity = {
            "engine": "torch",
            "weights": weights.digest(),
            "config": xxh3_128_hexdigest(json.dumps(settings, sort_keys=True).encode()),
            "dtype": str(options.dtype).removeprefix("torch."),
            "deterministic": str(options.deterministic),
        }
        if options.kernels:
            self.identity["kernels"] = library.VERSION
        self._warm_up(checkpoint)

    def _warm_up(self, checkpoint: Checkpoint) -> None:
        tables = {plane.name: {i: i for i in step_span(plane, 0, 1)} for plane in self.layout.planes}
        try:
            with torch.inference_mode():
                logits = self.model.forward(self._batch([ChunkInput([0], 0, tables)], [0]), self._cache)
        except (RuntimeError, IndexError) as error:
            cause = str(error).partition("\n")[0]
            raise CheckpointError(
                f"{checkpoint.name} fails to run ({cause}); check its config.json"
            ) from error
        if logits.shape[1] != checkpoint.vocab_size:
            raise CheckpointError(f"{checkpoint.name} has {logits.shape[1]} tokens; correct its vocab_size")

    @torch.inference_mode()
    def step(self, work: Sequence[ChunkInput]) -> list[Output]:
        """Queue a step's writes, and return each sampler's outputs, in order."""
        for plane in self.layout.planes:
            fresh = [w.tables[plane.name][i] for w in work for i in fresh_span(plane, w.start, w.end)]
            if fresh:
                # As words, since filling is done element by element.
                cache = self._cache[plane.name]
                words = cache.view(torch.int64) if plane.page_bytes % 8 == 0 else cache
                words.index_fill_(0, to_device(fresh, self.options.device), 0)
        rows: list[int] = []
        draws: list[tuple[ChunkInput, int]] = []
        for w, end in zip(work, accumulate(len(w.tokens) for w in work), strict=True):
            if w.sampler:
                draws.append((w, len(rows)))
                rows += range(end - 1 - w.drafts, end)
        logits = self._forward(work, rows)
        return _sample(logits, [(w, row) for w, row in draws if not w.intact or w.intact.result()])

    def _forward(self, work: Sequence[ChunkInput], rows: Sequence[int]) -> torch.Tensor:
        """The logits of `rows`. Scorers get theirs on the way."""
        wanted, scored, first = list(rows), [], 0
        for w in work:
            if w.scorer and (count := len(w.scorer.targets(w.start, w.end))):
                scored.append((w.scorer, w.start, slice(len(wanted), len(wanted) + count)))
                wanted += range(first, first + count)
            first += len(w.tokens)
        logits = self.model.forward(self._batch(work, wanted), self._cache)
        for scorer, start, part in scored:
            scorer.add(start, logits[part])
        return logits[: len(rows)]

    def _batch(self, work: Sequence[ChunkInput], logit_rows: Sequence[int]) -> Batch:
        device = self.options.device
        chunks: list[Chunk] = []
        columns: tuple[list[int], list[int], list[int]] = [], [], []
        for number, w in enumerate(work):
            chunks.append(Chunk(len(columns[0]), w.start, len(w.tokens)))
            columns[0].extend(w.tokens)
            columns[1].extend(range(w.start, w.end))
            columns[2].extend([number] * len(w.tokens))
        tokens, positions, sequences = to_device(columns, device)
        tables = {
            name: buffer.update([(w.tables[name], w.start, w.end) for w in work])
            for name, buffer in self._tables.items()
        }
        return Batch(tokens, positions, sequences, chunks, tables, to_device(logit_rows, device))


def _sample(logits: torch.Tensor, draws: Sequence[tuple[ChunkInput, int]]) -> list[Output]:
    """Each draw is a chunk and its first row of logits.

    A token is drawn just as it would be in a step of its own. A draft only decides whether the next row
    follows from that token, and so may be used. No sampler sees a row that it would have to take back.
    """
    outputs: list[Output] = []
    depth = 0
    while draws:
        rows = logits if len(draws) == len(logits) else logits[[row + depth for _, row in draws]]
        outputs += (drawn := sample(rows, [w.sampler for w, _ in draws if w.sampler]))
        draws = [
            (w, row)
            for (w, row), output in zip(draws, drawn, strict=True)
            if depth < w.drafts and output.token == w.tokens[depth - w.drafts] and not output.finish
        ]
        depth += 1
    return outputs
