"""Tiny DeepSeek models in the torch engine: decode rate beside transformers, and a prompt's time and memory.

Rates are per CPU-second on one thread. Memory is measured in a fresh process for each length, on Linux.
"""

import argparse
import asyncio
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, get_args
from unittest.mock import patch

import torch

from workers.api.config import EngineConfig
from workers.api.request import Output, Request, Sampling
from workers.checkpoint.tiny_model import Kind, write_tiny_model
from workers.engines.torch.engine import TorchEngine
from workers.engines.torch.kernels import library

Answers = list[list[int]]


def _prompts(lengths: list[int], seed: int) -> Answers:
    rng = random.Random(seed)
    return [rng.choices(range(3, 500), k=length) for length in lengths]


def _engines(config: EngineConfig) -> dict[str, TorchEngine]:
    compiled = TorchEngine(config)
    with patch.object(library, "load", lambda: None):
        return {"with the kernels": compiled, "on torch alone": TorchEngine(config)}


async def _generate(engine: TorchEngine, prompts: Answers, tokens: int) -> tuple[Answers, float]:
    """The answers, and the CPU time after the step that gave the first tokens."""
    answers: Answers = [[] for _ in prompts]
    steps: asyncio.Queue[tuple[list[Output], float]] = asyncio.Queue()
    for number, prompt in enumerate(prompts):
        engine.add(Request(str(number), prompt, tokens, Sampling(temperature=0)))
    running = asyncio.create_task(
        engine.run(lambda outputs: steps.put_nowait((outputs, time.process_time())))
    )
    times = []
    while any(len(answer) < tokens for answer in answers):
        outputs, now = await steps.get()
        times.append(now)
        for output in outputs:
            if output.token is None:
                raise RuntimeError(output.error)
            answers[int(output.request_id)].append(output.token)
    running.cancel()
    if len(times) != tokens:
        raise RuntimeError("the prompts took more than one step, so prefill would count as decode")
    return answers, times[-1] - times[0]


@torch.inference_mode()
def _one_by_one(model: Any, prompts: Answers, tokens: int) -> tuple[Answers, float]:
    """A bare loop over transformers' cache, which is quicker than its `generate`."""
    answers, seconds = [], 0.0
    for prompt in prompts:
        result = model(torch.tensor([prompt]), use_cache=True, logits_to_keep=1)
        answer = [int(result.logits[0, -1].argmax())]
        began = time.process_time()
        while len(answer) < tokens:
            result = model(torch.tensor([answer[-1:]]), cache=result.cache, use_cache=True)
            answer.append(int(result.logits[0, -1].argmax()))
        seconds += time.process_time() - began
        answers.append(answer)
    return answers, seconds


async def decode_rates(folder: Path, sequences: int, tokens: int, rounds: int) -> None:
    from transformers import AutoModelForCausalLM

    lengths = [10 + 19 * number for number in range(sequences)]
    reference = AutoModelForCausalLM.from_pretrained(folder)
    # Its indexer breaks ties by position only when told to.
    source: Any = sys.modules[type(reference).__module__]
    source.select_topk_indices = partial(source.select_topk_indices, deterministic=True)
    config = EngineConfig(
        str(folder), device="cpu", chunk_tokens=sum(lengths), max_sequences=sequences, speculate=0
    )
    engines = _engines(config)
    for engine in engines.values():  # oneDNN compiles a kernel for each new shape
        await _generate(engine, _prompts(lengths, -rounds), tokens)
    rates, equal = defaultdict(list), Counter[str]()
    for seed in range(rounds):
        prompts = _prompts(lengths, seed)
        results = {"transformers": _one_by_one(reference, prompts, tokens)}
        results |= {name: await _generate(engine, prompts, tokens) for name, engine in engines.items()}
        for name, (answers, seconds) in results.items():
            rates[name].append(sequences * (tokens - 1) / seconds)
            equal[name] += sum(a == b for a, b in zip(answers, results["transformers"][0], strict=True))

    rate = {name: statistics.median(values) for name, values in rates.items()}
    print(f"  {sequences} sequences of {lengths[0]} to {lengths[-1]} tokens, median of {rounds} rounds")
    print(f"  transformers, one by one: {rate['transformers']:,.0f} tokens/s")
    for name in engines:
        print(
            f"  Baton, {name}: {rate[name]:,.0f} tokens/s, {rate[name] / rate['transformers']:.1f}x; "
            f"{equal[name]} of {sequences * rounds} answers equal"
        )


async def prefill_times(folder: Path, length: int, rounds: int) -> None:
    engines = _engines(EngineConfig(str(folder), device="cpu"))
    times: dict[str, list[float]] = defaultdict(list)
    for seed in range(rounds):
        for name, engine in engines.items():
            began = time.process_time()
            await _generate(engine, _prompts([length], seed), 1)
            times[name].append(time.process_time() - began)
    for name, values in times.items():
        print(f"  Baton, {name}: a {length:,}-token prompt takes {statistics.median(values):.2f} s")


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _memory(folder: Path, length: int) -> tuple[int, int]:
    """The bytes of pools that just fit the prompt, and of the most that computing it adds to the process."""
    engine = TorchEngine(EngineConfig(str(folder), device="cpu", cache_tokens=length + 2, max_sequences=1))
    pools = sum(segment.numel() for segments in engine.store.segments.values() for segment in segments)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    asyncio.run(_generate(engine, _prompts([length], 0), 1))
    return pools, _resident("VmHWM") - before


def memory(folder: Path, length: int) -> None:
    totals = []
    for tokens in (length, 10 * length):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            pools, working = process.submit(_memory, folder, tokens).result()
        totals.append(pools + working)
        print(f"  {tokens:,}-token prompt: {pools / 1e6:.1f} MB of pages, {working / 1e6:.1f} MB at work")
    print(f"  10 times the prompt needs {totals[1] / totals[0]:.1f} times the memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=get_args(Kind), default=get_args(Kind))
    parser.add_argument("--sequences", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=32, help="of each answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt", type=int, default=2000, help="the shorter prompt for the memory")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for kind in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_tiny_model(kind, Path(scratch))
            print(f"tiny {kind}")
            asyncio.run(decode_rates(folder, args.sequences, args.tokens, args.rounds))
            asyncio.run(prefill_times(folder, 10 * args.prompt, args.rounds))
            memory(folder, args.prompt)


if __name__ == "__main__":
    main()
