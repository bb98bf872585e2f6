"""One stream on the torch engine with and without drafts, and what a step costs besides its model.

The two engines run in this process and take turns. Rates count from an answer's first token to its last,
and are medians of the rounds. The answers must be equal, logprobs included.
"""

import argparse
import asyncio
import colorsys
import inspect
import random
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import torch
from tokenizers import Tokenizer

from workers.api.config import EngineConfig
from workers.api.request import Output, Request, Sampling
from workers.checkpoint.files import locate
from workers.checkpoint.tiny_model import write_tiny_model
from workers.engines.torch.engine import TorchEngine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}"
_FILE = "\n".join(map(inspect.getsource, (colorsys.rgb_to_hsv, colorsys.hsv_to_rgb)))
STREAMS = {
    "copying": (
        _CHAT.format(
            f"```python\n{_FILE}```\nRename rgb_to_hsv to to_hsv, and give the whole file again.",
            "```python\ndef to_hsv(",
        ),
        Sampling(temperature=0, logprobs=0),
    ),
    # A small model that is greedy soon repeats itself, which is copying too.
    "not copying": (
        _CHAT.format("Write a long story about a lighthouse keeper.", ""),
        Sampling(temperature=0.9, seed=1, logprobs=0),
    ),
}

Steps = asyncio.Queue[list[Output]]


@dataclass(frozen=True)
class Comparison:
    plain: float
    """Tokens a second, as is the next."""
    drafting: float
    ratios: list[float]
    """One for each round."""
    accepted: int
    """Drafts in one answer, as is the next."""
    rejected: int


@asynccontextmanager
async def _running(config: EngineConfig) -> AsyncIterator[tuple[TorchEngine, Steps]]:
    engine, steps = TorchEngine(config), Steps()
    async with asyncio.TaskGroup() as group:
        loop = group.create_task(engine.run(steps.put_nowait))
        yield engine, steps
        loop.cancel()


async def _answer(engine: TorchEngine, steps: Steps, request: Request) -> tuple[float, list[Output]]:
    engine.add(request)
    outputs, began = await steps.get(), time.perf_counter()
    while not outputs[-1].finish:
        outputs += await steps.get()
    return (len(outputs) - 1) / (time.perf_counter() - began), outputs


async def compare_streams(
    model: str = MODEL,
    *,
    rounds: int = 3,
    tokens: int = 192,
    threads: int = 1,
    speculate: int = EngineConfig.speculate,
) -> dict[str, Comparison]:
    """For each of `STREAMS`, in float32."""
    tokenizer = Tokenizer.from_file(str(locate(model, weights=True).path / "tokenizer.json"))
    config = EngineConfig(model, dtype="float32", threads=threads, cache_tokens=2048, speculate=speculate)
    results = {}
    async with _running(replace(config, speculate=0)) as plain, _running(config) as drafting:
        for name, (text, sampling) in STREAMS.items():
            request, rows = Request(name, tokenizer.encode(text).ids, tokens, sampling), []
            for side in (plain, drafting):
                await _answer(*side, replace(request, max_tokens=4))
            before = drafting[0].stats()
            for _ in range(rounds):
                (slow, expected), (fast, found) = [
                    await _answer(*side, request) for side in (plain, drafting)
                ]
                if found != expected or found[-1].error:
                    raise RuntimeError(f"the stream that is {name} failed, or drafts changed its answer")
                rows.append((slow, fast))
            slow, fast = map(statistics.median, zip(*rows, strict=True))
            after = drafting[0].stats()
            accepted = (after.accepted_drafts - before.accepted_drafts) // rounds
            rejected = (after.rejected_drafts - before.rejected_drafts) // rounds
            results[name] = Comparison(slow, fast, [b / a for a, b in rows], accepted, rejected)
    return results


def ratios(model: str = MODEL, rounds: int = 3) -> dict[str, list[float]]:
    """For each of `STREAMS` and each round: tokens a second with drafts, over those without."""
    return {name: each.ratios for name, each in asyncio.run(compare_streams(model, rounds=rounds)).items()}


async def step_seconds(context: int, sequences: int = 64, steps: int = 128) -> float:
    """The mean CPU time of a decode step, with a tiny V4's seven planes and no forward pass.

    That leaves scheduling, page tables, hashing, sealing, and sampling under penalties. The sequences share
    their prompt, which saves memory and leaves each its own tables.
    """
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model("v4", Path(folder), max_position_embeddings=2 * context + 4096)
        vocabulary = locate(folder, weights=False).vocab_size
        config = EngineConfig(folder, cache_tokens=context + 1024 * sequences, max_sequences=sequences)
        prompt = random.Random(0).choices(range(vocabulary), k=context)
        sampling = Sampling(temperature=0, repetition_penalty=1.1, frequency_penalty=0.1)
        async with _running(replace(config, device="cpu")) as (engine, outputs):
            with patch.object(
                engine.runner.model, "forward", lambda batch, _: torch.rand(len(batch.logit_rows), vocabulary)
            ):
                await _answer(engine, outputs, Request("first", prompt, 2, sampling))
                for number in range(sequences):
                    engine.add(Request(str(number), prompt, 1000, sampling))
                while len({output.request_id for output in await outputs.get()}) < sequences:
                    pass
                began = time.process_time()
                for _ in range(steps):
                    await outputs.get()
                return (time.process_time() - began) / steps


async def main(options: argparse.Namespace) -> None:
    if options.rounds:
        print(f"{options.model}, float32, {options.threads} thread(s), {options.tokens} tokens out")
        columns = "plain /s", "drafts /s", "ratio", "accepted", "rejected"
        print(f"{'one stream':<24}" + "".join(f"{column:>10}" for column in columns))
        settings = {name: getattr(options, name) for name in ("rounds", "tokens", "threads", "speculate")}
        for name, c in (await compare_streams(options.model, **settings)).items():
            rates = f"{c.plain:>10.1f}{c.drafting:>10.1f}{statistics.median(c.ratios):>10.2f}"
            print(f"{name:<24}{rates}{c.accepted:>10}{c.rejected:>10}")
    for context in options.contexts:
        milliseconds = 1e3 * await step_seconds(context)
        print(f"a step without its model, 64 sequences of {context} tokens: {milliseconds:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="one with SmolLM2's chat format")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--speculate", type=int, default=EngineConfig.speculate)
    parser.add_argument("--contexts", type=int, nargs="*", default=[1000, 100_000])
    asyncio.run(main(parser.parse_args()))
