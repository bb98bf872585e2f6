"""The suspected bug as a control: KV is declared ready while index-K is still in flight.

`python -m tests.chaos.control` prints its rate of wrong answers beside Baton's, under the same delays.
"""

import asyncio
import tempfile
from pathlib import Path

from tests.chaos.pool import pool
from tests.chaos.workload import Crowd, record, write_model
from tests.support.network import isolate

DELAY_STEPS = 16
"""How late index-K lands on a busy decode worker. Not in seconds, so that any machine has the race."""


def congested(model, *, racy, **settings):
    """A pool of 1 + 1 workers whose index-K is late under load: the control if `racy`, and else Baton."""
    return pool(model, 1, 1, standing=[("congest", DELAY_STEPS, racy)], hasty=False, **settings)


def outcomes(model, scripts, concurrency, **settings):
    """Each conversation once, on a pool of its own, whose cache holds nothing from another run."""
    with congested(model, **settings) as made:
        crowd = Crowd(made.url, scripts)
        asyncio.run(crowd.run(concurrency, lambda: crowd.begun >= len(scripts)))
    return crowd.outcomes


def main():
    isolate()
    print("| index-K | at once | control: wrong tokens | control: any difference | Baton: any difference |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder))
        for index_dtype in ("fp8", "bfloat16"):
            with pool(model, 0, 1, index_dtype=index_dtype, hasty=False) as quiet:
                scripts = asyncio.run(record(quiet, model, 64, 2))
            for concurrency, count in ((64, 64), (16, 64), (1, 16)):
                control, baton = (
                    outcomes(model, scripts[:count], concurrency, racy=racy, index_dtype=index_dtype)
                    for racy in (True, False)
                )
                counts = control["wrong tokens"], *(each.total() - each["right"] for each in (control, baton))
                cells = [f"{wrong} of {baton.total()}" for wrong in counts]
                print(f"| {index_dtype} | {concurrency} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
