"""`baton verify`"""

import random
import sys
from typing import Annotated

import typer

from orchestrator.tools.terminal import ApiKey, JsonFile, Model, Timeout, Url, publish, run


def verify(
    url: Url,
    model: Model = None,
    api_key: ApiKey = None,
    concurrency: Annotated[
        int, typer.Option(min=2, max=4096, help="Conversations at once, under load.")
    ] = 64,
    conversations: Annotated[
        int, typer.Option("--probes", min=1, max=4096, help="Different conversations.")
    ] = 12,
    rounds: Annotated[
        int, typer.Option(min=1, max=1000, help="Conversations for each client under load.")
    ] = 1,
    context: Annotated[
        int, typer.Option(min=16, max=1 << 22, help="Tokens in the longest conversations.")
    ] = 3072,
    max_tokens: Annotated[int, typer.Option(min=1, help="The limit of an answer, with its reasoning.")] = 256,
    tolerance: Annotated[float, typer.Option(min=0, help="The most that rounding may move a logprob.")] = 1.0,
    evict_tokens: Annotated[
        int,
        typer.Option(min=0, help="Filler that empties the prefix cache, if the server has no cache_salt."),
    ] = 0,
    timeout: Timeout = 900,
    json_file: JsonFile = None,
) -> None:
    """Check that a server answers under load as it does alone. Exits 1 on a fault, 2 if it cannot check."""
    from orchestrator.tools.client.streaming import Target
    from orchestrator.tools.verify.check import VerifyOptions, check

    target = Target(url, model, api_key, timeout)
    options = VerifyOptions(concurrency, conversations, rounds, context, max_tokens, tolerance, evict_tokens)

    def say(line: str) -> None:
        # By `sys`, whose streams the progress display replaces so as to print above itself.
        print(line, file=sys.stderr if str(json_file) == "-" else sys.stdout, flush=True)

    report = run(lambda stage: check(target, options, stage, random.Random(), say), json_file)
    publish(report.lines(), report.as_json(), json_file)
    raise typer.Exit(1 if report.faults else 0)
