"""Checks `baton bench`'s figures: one Baton runs under its load, and then under that of guidellm 0.8."""

import asyncio
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated
from urllib.request import urlopen

import typer

from benchmarks.peers.deployments import SMOLLM2, baton
from benchmarks.peers.load import LIMITS, measure
from orchestrator.operations.samples import Samples
from orchestrator.tools.bench.figures import figures
from orchestrator.tools.bench.workload import Workload
from orchestrator.tools.client.answer import Json
from workers.checkpoint.files import locate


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
    program: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="guidellm's program.")],
    model: str = SMOLLM2,
    clients: int = 16,
    requests: int = 64,
    input_tokens: int = 192,
    output_tokens: int = 64,
) -> None:
    folder = locate(model, weights=True).path
    with baton("", in_all_loads=False).start(folder) as (url,):
        cross_check(
            program, url, str(folder), Workload("fixed", clients, requests, input_tokens, output_tokens)
        )


if __name__ == "__main__":
    typer.run(main)
