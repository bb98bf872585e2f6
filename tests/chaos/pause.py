"""How long a stream pauses when its decode worker is lost: `python -m tests.chaos.pause`.

The time-outs are serving's own. The pause is the longest gap between two tokens, as the client sees it.
"""

import itertools
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

from tests.chaos.pool import pool
from tests.chaos.workload import write_model
from tests.support.completions import complete, prompt_of, streaming
from tests.support.network import isolate

TOKENS = 60
RUNS = [(signal.SIGKILL, 100, 7), (signal.SIGKILL, 2000, 3), (signal.SIGSTOP, 100, 1)]
"""The signal, the prompt's length, and how many times."""


def gaps(made, number, prompt, length=TOKENS):
    """The seconds between the tokens of a stream whose worker gets the signal after the fifth."""
    arrivals, tokens = [], []
    with streaming(made, prompt, length) as stream:
        for token in stream:
            arrivals.append(time.monotonic())
            tokens.append(token)
            if len(tokens) == 5:
                (victim,) = [worker["pid"] for worker in made.workers("decode") if worker["running"]]
                os.kill(victim, number)
    if number == signal.SIGSTOP:
        os.kill(victim, signal.SIGKILL)
    made.heal()
    assert tokens == complete(made, prompt, length).tokens
    return [later - earlier for earlier, later in itertools.pairwise(arrivals)]


def main():
    isolate()
    print(
        "| Signal | Prompt tokens | Runs | Usual gap, ms | Median pause, ms | Longest, ms |\n"
        + "|---" * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder))
        with pool(model, 1, 2, transport="auto", hasty=False) as made:
            for number, length, times in RUNS:
                runs = [gaps(made, number, prompt_of(length, (number, run))) for run in range(times)]
                pauses = list(map(max, runs))
                figures = statistics.median(itertools.chain(*runs)), statistics.median(pauses), max(pauses)
                cells = number.name, length, times, *(f"{1000 * seconds:.0f}" for seconds in figures)
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
