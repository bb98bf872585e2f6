"""Baton beside vLLM, in turn on the same cores, with the same model, dtype and load.

The peers are one `vllm serve` on all cores, and a prefill/decode pair with NixlConnector. This client plays
the pair's proxy, so the pair pays for no extra hop. Each round starts every deployment anew, so that none
shares the cores with another's idle processes.

Baton and the one vLLM can each trade throughput for short gaps, so each runs once for either.

With `--guidellm PATH`, only Baton runs: under `baton bench`'s load, and then under that outside generator's.
"""

import asyncio
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated
from urllib.request import urlopen

import typer

from benchmarks.ports import free_port
from benchmarks.vllm_connector import NIXL, OPTIONS, servers
from orchestrator.operations.samples import Samples
from orchestrator.tools.bench.figures import Limits, figures, latencies
from orchestrator.tools.bench.plot import Series, plot
from orchestrator.tools.bench.workload import Workload, drive
from orchestrator.tools.client.answer import Answer, Json
from orchestrator.tools.client.streaming import Client, Target, connect
from workers.checkpoint.files import locate

ROOT = Path(__file__).parents[1]
VLLM = ROOT / ".venv-vllm/bin/vllm"
CORES = len(os.sched_getaffinity(0))
COMMON = ["--served-model-name=model", "--dtype=float32"]
BATONS = {"Baton, 1+1": 1, "Baton, 2+1": 2}
"""Prefill workers."""
SINGLE, SMOOTH, PAIR = "one vLLM", "one vLLM, short steps", "vLLM pair with NixlConnector"
SHORT_STEP = 64
LIMITS = Limits(first_token=5, per_token=0.2)
Sessions = list[list[Answer]]


class Pair(Client):
    """A decode server's client, which first has the prefill server compute the prompt."""

    prefill_url: str

    async def ask(self, route: str, body: Json, headers: dict[str, str] | None = None) -> Answer:
        began = time.perf_counter()
        handoff = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}, "stream_options": None}
        async with self.http.post(f"{self.prefill_url}/v1/{route}", json=body | handoff) as reply:
            prefilled = await reply.json()
        # Without blocks to read, the decode server would compute the prompt by itself.
        if not (pages := prefilled.get("kv_transfer_params") or {}).get("remote_block_ids"):
            raise RuntimeError(f"the prefill server offers no blocks: {prefilled}")
        return replace(await super().ask(route, body | {"kv_transfer_params": pages}, headers), began=began)


def threads(count: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(max(count, 1))}


def vllm(model: str, **options: object) -> list[str]:
    """Eager, since compiling costs over a minute and gains nothing: the time goes to the matrix products."""
    options = {**OPTIONS, "block_size": 32, **options}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return [str(VLLM), "serve", model, *COMMON, "--enforce-eager", "--disable-log-stats", *flags]


def baton(model: str, flags: list[str]) -> AbstractContextManager[list[str]]:
    command = ["baton", "serve", f"--model={model}", *COMMON, "--no-dashboard", "--handoff=always", *flags]
    return servers([(command, threads(CORES // 2))])


def single(model: str, step_tokens: int) -> AbstractContextManager[list[str]]:
    return servers([(vllm(model, max_num_batched_tokens=step_tokens), threads(CORES))])


def pair(model: str) -> AbstractContextManager[list[str]]:
    command = vllm(model, kv_transfer_config=json.dumps(NIXL))
    channels = [{"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())} for _ in range(2)]
    return servers([(command, threads(CORES // 2) | channel) for channel in channels])


async def measure(urls: list[str], workload: Workload) -> Sessions:
    """`urls` is one server, or a prefill and a decode server."""
    async with connect(target := Target(urls[-1], timeout=600)) as client:
        if len(urls) == 2:
            paired = Pair(client.http, target)
            paired.base, paired.model, paired.prefill_url = client.base, client.model, urls[0]
            client = paired
        sessions = await drive(client, workload, lambda name, steps: lambda: None)
    found = figures(sessions, LIMITS)
    if found["failed"] or found["output_tokens"] != workload.sessions * workload.output_tokens:
        raise RuntimeError(f"the run did not do the work asked of it: {found}")
    return sessions


def compare(model: str, workload: Workload, rounds: int, flags: list[str], step: int, picture: Path) -> None:
    starts: dict[str, Callable[[], AbstractContextManager[list[str]]]] = {
        **{name: partial(baton, model, [f"--prefill={count}", *flags]) for name, count in BATONS.items()},
        SINGLE: partial(single, model, step),
        SMOOTH: partial(single, model, SHORT_STEP),
        PAIR: partial(pair, model),
    }
    runs: dict[str, list[Sessions]] = {name: [] for name in starts}
    print(f"{'':40}{'tokens in':>10}{'tokens/s':>10}{'first p50':>11}{'gap p50':>10}{'gap p99':>10}")
    for number in range(1, rounds + 1):
        for name, start in starts.items():
            try:
                with start() as urls:
                    runs[name].append(asyncio.run(measure(urls, workload)))
            except Exception as error:  # The others' figures are still worth their minutes.
                print(f"round {number}, {name}: FAILED: {type(error).__name__}: {error}", flush=True)
            else:
                show(f"round {number}, {name}", summary(runs[name][-1]))
    medians = {
        name: [statistics.median(column) for column in zip(*map(summary, each), strict=True)]
        for name, each in runs.items()
        if each
    }
    for name, row in medians.items():
        show(f"median, {name}", row)
    for what, column, peer, goal in (
        ("output tokens/s", 1, PAIR, "at least 2.5"),
        ("output tokens/s", 1, SINGLE, "at least 1.25"),
        ("output tokens/s", 1, SMOOTH, "no goal"),
        ("p99 gap between tokens", 4, SINGLE, "at most 0.2"),
        ("p99 gap between tokens", 4, SMOOTH, "no goal"),
    ):
        for ours in BATONS:
            if ours in medians and peer in medians:
                print(
                    f"{what}, {ours} / {peer}: {medians[ours][column] / medians[peer][column]:.2f} ({goal})"
                )
    if any(len(each) < rounds for each in runs.values()):
        raise typer.Exit(1)
    series = [
        Series(name, medians[name][1], latencies([s for run in runs[name] for s in run])) for name in runs
    ]
    shape = f"{workload.clients} clients, {workload.input_tokens} tokens in, {workload.output_tokens} out"
    picture.write_text(plot(f"fp32 on {CORES} cores: {shape}", series), encoding="utf-8")
    print(f"wrote {picture}")


def summary(sessions: Sessions) -> list[float]:
    found = figures(sessions, LIMITS)
    first, gap = found["latency"]["first_token"], found["latency"]["gap"]
    tokens_in = found["input_tokens"] / found["requests"]
    return [tokens_in, found["output_tokens_per_second"], first["p50"], gap["p50"], gap["p99"]]


def show(name: str, row: list[float]) -> None:
    print(f"{name:40}{row[0]:10.0f}{row[1]:10.1f}{row[2]:9.2f} s{row[3]:8.3f} s{row[4]:8.3f} s", flush=True)


def outside(program: Path, url: str, tokenizer: str, workload: Workload) -> Json:
    """guidellm 0.8's figures of the same load."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        options = {
            "backend": f"kind=openai_http,target={url},request_format=/v1/completions",
            "profile": f"kind=concurrent,streams={workload.clients}",
            "constraint": f"kind=max_requests,count={workload.sessions}",
            "data": f"kind=synthetic_text,prompt_tokens={workload.input_tokens},"
            f"output_tokens={workload.output_tokens}",
            "tokenizer": f"kind=huggingface_auto,model={tokenizer}",
            "output": f"kind=json,path={report}",
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        subprocess.run(
            [program.absolute(), "run", "--disable-console", *flags], cwd=folder, check=True, timeout=900
        )
        (benchmark,) = json.loads(report.read_bytes())["benchmarks"]
    return dict(benchmark["metrics"])


def server_seconds(url: str) -> list[float]:
    """All requests' times so far by the server's own clock: to the first token, and to the end."""
    with urlopen(f"{url}/metrics") as reply:
        samples = Samples(reply.read().decode())
    return [samples.total(f"baton_{name}_seconds_sum") for name in ("time_to_first_token", "request")]


def cross_check(program: Path, url: str, tokenizer: str, workload: Workload) -> None:
    """The two runs load the server differently, so each is also set beside the server's own clock."""
    ours = figures(asyncio.run(measure([url], workload)), LIMITS)
    between = server_seconds(url)
    metrics, times = outside(program, url, tokenizer, workload), ours["latency"]
    first, whole = (
        (ran * 1e3 / workload.sessions, (both - ran) * 1e3 / workload.sessions)
        for ran, both in zip(between, server_seconds(url), strict=True)
    )

    def theirs(name: str) -> float:
        return float(metrics[name]["successful"]["mean"])

    print(f"{'':32}{'baton bench':>12}{'guidellm':>12}{'ratio':>8}")
    for name, a, b in (
        ("requests answered", ours["requests"], metrics["request_totals"]["successful"]),
        ("tokens in, mean", ours["input_tokens"] / ours["requests"], theirs("prompt_token_count")),
        ("tokens out, mean", ours["output_tokens"] / ours["requests"], theirs("output_token_count")),
        ("output tokens/s", ours["output_tokens_per_second"], theirs("output_tokens_per_second")),
        ("first token, mean ms", times["first_token"]["mean"] * 1e3, theirs("time_to_first_token_ms")),
        ("  by the server's clock", *first),
        ("time per token, mean ms", times["per_token"]["mean"] * 1e3, theirs("inter_token_latency_ms")),
        ("whole request, mean ms", times["request"]["mean"] * 1e3, theirs("request_latency") * 1e3),
        ("  by the server's clock", *whole),
    ):
        print(f"{name:32}{a:12.1f}{b:12.1f}{a / b:8.2f}")


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    clients: int = 16,
    requests: int = 64,
    input_tokens: int = 192,
    output_tokens: int = 64,
    vllm_step_tokens: Annotated[
        int, typer.Option(help="The one vLLM's max_num_batched_tokens. Fewer shorten its gaps.")
    ] = 1024,
    baton_flags: Annotated[str, typer.Option(help="More flags for `baton serve`.")] = "",
    picture: Annotated[Path, typer.Option("--plot", dir_okay=False)] = ROOT / "docs/peers.svg",
    guidellm: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="Its program.")] = None,
) -> None:
    if not (guidellm or VLLM.exists()):
        raise typer.BadParameter(f"there is no {VLLM}. Run `make install-vllm`.")
    folder = str(locate(model, weights=True).path)
    workload = Workload("fixed", clients, requests, input_tokens, output_tokens)
    print(f"{model}, fp32, {CORES} cores: {requests} requests from {clients} clients")
    if guidellm:
        with baton(folder, baton_flags.split()) as (url,):
            cross_check(guidellm, url, folder, workload)
    else:
        compare(folder, workload, rounds, baton_flags.split(), vllm_step_tokens, picture)


if __name__ == "__main__":
    typer.run(main)
