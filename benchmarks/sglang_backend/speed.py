"""Throughput and time to first token with Baton's handoff, digests included, and with SGLang's own.

Each has a prefill and a decode scheduler of one thread, behind its own router. Both are started and then
take turns, so that a change in the machine's speed falls on both.
"""

import asyncio
import statistics
import time
from contextlib import ExitStack
from typing import Annotated

import psutil
import typer

from benchmarks.peers.load import LIMITS, measure
from benchmarks.sglang_backend.deployments import DEPLOYMENTS, OPTIONS
from orchestrator.tools.bench.figures import figures
from orchestrator.tools.bench.workload import Workload
from workers.checkpoint.files import locate

COLUMNS = "output tokens/s", "first token, s", "first token alone, s"
_ALONE = 3


def one_round(url: str, load: Workload) -> list[float]:
    """The times to the first token are medians."""
    # Two tokens, so that both sides hand off.
    quiet = Workload("fixed", 1, _ALONE, load.input_tokens, 2)
    loaded, alone = (figures(asyncio.run(measure([url], each)), LIMITS) for each in (load, quiet))
    first_tokens = (each["latency"]["first_token"]["p50"] for each in (loaded, alone))
    return [loaded["output_tokens_per_second"], *first_tokens]


def idle_cores(seconds: float = 3.0) -> float:
    """What both deployments take at rest. One that waits its turn takes its part of that from the other."""
    processes = psutil.Process().children(recursive=True)
    before = sum(sum(each.cpu_times()[:2]) for each in processes)
    time.sleep(seconds)
    return (sum(sum(each.cpu_times()[:2]) for each in processes) - before) / seconds


def show(name: str, row: list[float]) -> None:
    print(f"{name:20}" + "".join(f"{value:22.3f}" for value in row), flush=True)


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    clients: int = 16,
    requests: int = 16,
    input_tokens: int = 128,
    output_tokens: int = 16,
) -> None:
    folder = str(locate(model, weights=True).path)
    load = Workload("fixed", clients, requests, input_tokens, output_tokens)
    rows: dict[str, list[list[float]]] = {name: [] for name in DEPLOYMENTS}
    with ExitStack() as stack:
        urls = {
            name: stack.enter_context(start(folder, 1, 1, OPTIONS, {})) for name, start in DEPLOYMENTS.items()
        }
        print(
            f"{model}, fp32: {requests} requests, {clients} at once, {input_tokens} in, {output_tokens} out"
        )
        print(f"{'':20}" + "".join(f"{column:>22}" for column in COLUMNS))
        for number in range(rounds):
            for name in sorted(urls, reverse=bool(number % 2)):
                rows[name].append(one_round(urls[name], load))
                show(f"round {number + 1}, {name}", rows[name][-1])
        idle = idle_cores()
    medians = {name: list(map(statistics.median, zip(*each, strict=True))) for name, each in rows.items()}
    for name, row in medians.items():
        show(f"median, {name}", row)
    show("baton / sglang", [a / b for a, b in zip(medians["baton"], medians["sglang"], strict=True)])
    print(f"at rest, both together take {idle:.2f} cores")


if __name__ == "__main__":
    typer.run(main)
