"""`baton bench`"""

from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.tools.terminal import ApiKey, JsonFile, Model, Stage, Timeout, Url, publish, run, write

MAX_TOKENS = 1 << 22


class Kind(StrEnum):
    FIXED = "fixed"
    AGENT = "agent"


def bench(
    url: Url,
    model: Model = None,
    api_key: ApiKey = None,
    workload: Annotated[Kind, typer.Option(help="Single requests, or conversations that grow.")] = Kind.FIXED,
    concurrency: Annotated[int, typer.Option(min=1, max=16384, help="Clients.")] = 16,
    sessions: Annotated[
        int | None,
        typer.Option(min=1, help="Requests or conversations in all. Default: two for each client."),
    ] = None,
    input_tokens: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_TOKENS, help="Tokens in a first prompt. Default: 192, or 1200 for agents."
        ),
    ] = None,
    output_tokens: Annotated[int, typer.Option(min=1, help="Tokens in an answer.")] = 64,
    turns: Annotated[int, typer.Option(min=1, help="Turns in an agent's conversation.")] = 4,
    turn_tokens: Annotated[
        int, typer.Option(min=1, max=MAX_TOKENS, help="Tokens that an agent adds in a turn.")
    ] = 30,
    max_first_token: Annotated[
        float, typer.Option(min=0, help="For goodput: seconds to the first token.")
    ] = 5.0,
    max_per_token: Annotated[
        float, typer.Option(min=0, help="For goodput: seconds per token after it.")
    ] = 0.2,
    timeout: Timeout = 900,
    json_file: JsonFile = None,
    plot_file: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", dir_okay=False, help="Write a plot as SVG.")
    ] = None,
) -> None:
    """Measure throughput, latency and goodput. Exits 1 if a request fails, 2 if it cannot measure."""
    from orchestrator.tools.bench.figures import Limits, figures, latencies, lines
    from orchestrator.tools.bench.plot import Series, plot
    from orchestrator.tools.bench.workload import Workload, drive
    from orchestrator.tools.client.answer import Answer
    from orchestrator.tools.client.streaming import Client, Target, connect

    length, growth = (1200, (turns, turn_tokens)) if workload is Kind.AGENT else (192, (1, 0))
    sessions = sessions or 2 * concurrency
    clients = min(concurrency, sessions)
    load = Workload(workload, clients, sessions, input_tokens or length, output_tokens, *growth)
    limits = Limits(max_first_token, max_per_token)

    async def measure(stage: Stage) -> tuple[Client, list[list[Answer]]]:
        async with connect(Target(url, model, api_key, timeout)) as client:
            return client, await drive(client, load, stage)

    client, answers = run(measure, json_file, plot_file)
    found = figures(answers, limits)
    title = f"{client.model}: {workload} workload, {clients} clients"
    report = {"url": client.base, "model": client.model, "workload": asdict(load), "limits": asdict(limits)}
    publish([title, *lines(found, limits, output_tokens)], report | found, json_file)
    if plot_file:
        write(
            plot_file,
            plot(title, [Series(client.model, found["output_tokens_per_second"], latencies(answers))]),
        )
    raise typer.Exit(1 if found["failed"] else 0)
