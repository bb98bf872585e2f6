"""An engine's steps beside their matrix products alone, with deterministic mode off and on.

The products are those of the linear layers that the step itself made, replayed on the same inputs.
Attention's own two products are timed inside a deterministic step. With them, and nothing else, a step would
be at its limit. All take turns; times and rates are medians of the rounds.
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
from typing import get_args
from unittest.mock import patch

import torch

from workers.api.config import DType, EngineConfig
from workers.api.request import Output, Request, Sampling
from workers.checkpoint.files import locate
from workers.engines.torch.engine import TorchEngine
from workers.engines.torch.layers import attention
from workers.engines.torch.layers.ops import Linear

STEPS = 4


class Bench:
    def __init__(self, config: EngineConfig) -> None:
        self.engine = TorchEngine(config)
        self.layers = locate(config.model, weights=True).config["num_hidden_layers"]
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

    async def products(self, run: Awaitable[float], *, last_step: bool) -> Callable[[], float]:
        """Record the products of a run, and return what times them."""
        calls: list[tuple[Linear, torch.Tensor]] = []
        product = Linear.product

        def record(linear: Linear, x: torch.Tensor, activate: bool = False) -> torch.Tensor:
            calls.append((linear, x))
            return product(linear, x, activate)

        with patch.object(Linear, "product", record):
            await run
        kept = list(dict(calls).items()) if last_step else calls

        def replay() -> float:
            began = self.now()
            for linear, x in kept:
                linear.product(x)
            return self.now() - began

        return replay

    async def attention_products(
        self, run: Callable[["Bench"], Awaitable[float]], *, decoding: bool
    ) -> float:
        """Seconds that a step spends in attention's products."""
        kernel, spans = "weighted_rows" if decoding else "ordered_matmul", []
        product = getattr(attention, kernel)

        def timed(*arguments: torch.Tensor) -> object:
            began = self.now()
            result = product(*arguments)
            spans.append(self.now() - began)
            return result

        with patch.object(attention, kernel, timed):
            await run(self)
        return sum(spans[-2 * self.layers * STEPS :]) / STEPS if decoding else sum(spans)


def _tokens(length: int) -> list[int]:
    return random.choices(range(256), k=length)


async def compare(
    name: str, run: Callable[[Bench], Awaitable[float]], benches: list[Bench], rounds: int, decoding: bool
) -> None:
    for bench in benches:
        await run(bench)
    replay = await benches[0].products(run(benches[0]), last_step=decoding)
    rows = []
    for _ in range(rounds):
        alone, attending = replay(), await benches[1].attention_products(run, decoding=decoding)
        off, on = [await run(bench) for bench in benches]
        rates = alone / off, alone / on, alone / (alone + attending), on / off
        rows.append([*(seconds * 1e3 for seconds in (alone, attending, off, on)), *rates])
    medians = map(statistics.median, zip(*rows, strict=True))
    print(f"{name:<28}" + "".join(f"{value:>10.2f}" for value in medians), flush=True)


async def main(options: argparse.Namespace) -> None:
    random.seed(0)
    tokens = options.sequences * (options.context + 64) + max(options.prompts)
    config = EngineConfig(options.model, dtype=options.dtype, threads=options.threads, cache_tokens=tokens)
    config = replace(config, page_tokens=options.page_tokens)
    benches = [Bench(replace(config, deterministic=mode)) for mode in (False, True)]
    print(f"{options.model}, {options.dtype}, {benches[0].engine.store.device}, {options.threads} thread(s)")
    columns = "alone ms", "attend ms", "off ms", "on ms", "rate off", "rate on", "limit", "on / off"
    print(" " * 28 + "".join(f"{column:>10}" for column in columns))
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
