"""An engine's steps with the compiled CPU kernels and on torch alone, beside their matrix products.

Torch runs with deterministic mode off and on. On a GPU there are no compiled kernels, so the last two engines
are alike. The products are those of a step's linear layers, with nothing between them. All take turns; times
and ratios are medians of the rounds.
"""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, get_args
from unittest.mock import patch

import torch

from workers.api.config import DType, EngineConfig
from workers.api.request import Output, Request, Sampling
from workers.engines.torch.engine import TorchEngine
from workers.engines.torch.kernels import library
from workers.engines.torch.layers.ops import Linear

STEPS = 4


class Bench:
    def __init__(self, config: EngineConfig) -> None:
        self.linears: list[Linear] = []
        """In the order of their making, which is the same in every engine."""
        make = Linear.__init__

        def record(linear: Linear, *arguments: Any) -> None:
            make(linear, *arguments)
            self.linears.append(linear)

        with patch.object(Linear, "__init__", record):
            self.engine = TorchEngine(config)
        self._ids = count()
        self._outputs: asyncio.Queue[list[Output]] = asyncio.Queue()
        self.loop = asyncio.create_task(self.engine.run(self._outputs.put_nowait))

    def now(self) -> float:
        """On one CPU thread, CPU time, which other processes disturb less."""
        self.engine.store.fence()()
        alone = self.engine.store.device.type == "cpu" and torch.get_num_threads() == 1
        return time.process_time() if alone else time.perf_counter()

    async def prefill(self, tokens: int) -> float:
        """Seconds to the first token of a new prompt."""
        began = self.now()
        self.engine.add(Request(str(next(self._ids)), _tokens(tokens), 1))
        await self._outputs.get()
        return self.now() - began

    async def decode(self, prompts: list[list[int]], sampling: Sampling) -> float:
        """Seconds for a step in which every sequence decodes. After the first call the prompts are cached."""
        for prompt in prompts:
            self.engine.add(Request(str(next(self._ids)), prompt, 1000, sampling))
        while len(outputs := await self._outputs.get()) < len(prompts):
            pass
        began = self.now()
        for _ in range(STEPS):
            await self._outputs.get()
        seconds = (self.now() - began) / STEPS
        for output in outputs:
            self.engine.cancel(output.request_id)
        while self.engine.stats().step_seconds:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return seconds

    async def inputs(self, run: Awaitable[float], *, last_step: bool) -> list[tuple[int, torch.Tensor]]:
        """Each product that a run makes on torch: the number of its linear layer, and its input."""
        calls: list[tuple[int, torch.Tensor]] = []
        call = Linear.__call__

        def record(linear: Linear, x: torch.Tensor, *, activate: bool = False) -> torch.Tensor:
            calls.append((self.linears.index(linear), x))
            return call(linear, x, activate=activate)

        with patch.object(Linear, "__call__", record):
            await run
        return list(dict(calls).items()) if last_step else calls

    def products(self, inputs: list[tuple[int, torch.Tensor]]) -> float:
        began = self.now()
        for number, x in inputs:
            self.linears[number](x)
        return self.now() - began


def _tokens(length: int) -> list[int]:
    return random.choices(range(256), k=length)


async def compare(
    name: str, run: Callable[[Bench], Awaitable[float]], benches: list[Bench], rounds: int, decoding: bool
) -> None:
    for bench in benches:
        await run(bench)
    inputs = await benches[0].inputs(run(benches[0]), last_step=decoding)
    rows = []
    for _ in range(rounds):
        off, on, compiled = [await run(bench) for bench in benches]
        alone = benches[-1].products(inputs)
        rows.append(
            [*(seconds * 1e3 for seconds in (off, on, compiled, alone)), on / compiled, alone / compiled]
        )
    medians = map(statistics.median, zip(*rows, strict=True))
    print(f"{name:<28}" + "".join(f"{value:>12.2f}" for value in medians), flush=True)


async def main(options: argparse.Namespace) -> None:
    random.seed(0)
    tokens = options.sequences * (options.context + 64) + max(options.prompts)
    config = EngineConfig(options.model, dtype=options.dtype, threads=options.threads, cache_tokens=tokens)
    config = replace(config, page_tokens=options.page_tokens, speculate=0)
    with patch.object(library, "load", lambda: None):
        benches = [Bench(replace(config, deterministic=mode)) for mode in (False, True)]
    benches.append(Bench(replace(config, deterministic=True)))
    kernels = benches[-1].engine.runner.options.kernels
    print(f"kernels: {kernels.instruction_set if kernels else 'none'}")
    print(f"{options.model}, {options.dtype}, {benches[0].engine.store.device}, {options.threads} thread(s)")
    columns = "torch off ms", "on ms", "kernels ms", "products ms", "speed-up", "efficiency"
    print(" " * 28 + "".join(f"{column:>12}" for column in columns))
    prompts = [_tokens(options.context - STEPS) for _ in range(options.sequences)]
    for kind, sampling in {"greedy": Sampling(temperature=0), "top-p": Sampling(top_p=0.9)}.items():
        name = f"decode {options.sequences} x {options.context}, {kind}"
        run = partial(Bench.decode, prompts=prompts, sampling=sampling)
        await compare(name, run, benches, options.rounds, decoding=True)
    for tokens in options.prompts:
        run = partial(Bench.prefill, tokens=tokens)
        await compare(f"prefill {tokens}", run, benches, options.rounds, decoding=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=get_args(DType))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--sequences", type=int, default=16)
    parser.add_argument("--context", type=int, default=224)
    parser.add_argument("--page-tokens", type=int, default=EngineConfig.page_tokens)
    parser.add_argument("--prompts", type=int, nargs="+", default=[192, 1200])
    parser.add_argument("--rounds", type=int, default=9)
    asyncio.run(main(parser.parse_args()))
