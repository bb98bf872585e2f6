"""Runs a million simulated schedules, or replays one: `python -m tests.proof.soak --help`."""

import argparse
import gc
import os
import sys
import time
import traceback
from collections import Counter
from multiprocessing import get_context

from tests.proof.simulation.cluster import simulate

BATCH = 1000


def _batch(seeds):
    """What happened, the CPU time, and the first failure."""
    began = time.process_time()
    try:
        return len(seeds), simulate(seeds), time.process_time() - began, None
    except Exception:
        return 0, Counter(), 0.0, traceback.format_exc()


def soak(seeds, processes):
    done, seconds, totals, began = 0, 0.0, Counter(), time.monotonic()
    gc.freeze()  # Or each full collection would walk all that torch has imported.
    with get_context("fork").Pool(processes) as pool:
        batches = (seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH))
        for count, outcomes, cpu, failure in pool.imap(_batch, batches):
            if failure:
                sys.exit(failure)
            done, seconds, totals = done + count, seconds + cpu, totals + outcomes
            if done % (10 * BATCH) == 0:
                left = (time.monotonic() - began) * (len(seeds) / done - 1) / 60
                print(f"{done:,} of {len(seeds):,} schedules passed; {left:.0f} min to go", flush=True)
    for outcome, count in sorted(totals.items()):
        print(f"{count:12,} {outcome}")
    print(f"{done:,} schedules from seed {seeds[0]} broke no invariant, in {seconds / 60:.1f} CPU-minutes.")


def replay(seed):
    trace = []
    try:
        simulate([seed], trace=trace)
    finally:
        print(*trace, sep="\n")
    print(f"Seed {seed} breaks no invariant.")


def main():
    parser = argparse.ArgumentParser(description="Simulate clusters under faults, and check the invariants.")
    parser.add_argument("--schedules", type=int, default=1_000_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--replay", type=int, metavar="SEED", help="print one schedule, event by event")
    options = parser.parse_args()
    if options.schedules < 1 or options.processes < 1:
        parser.error("--schedules and --processes must be at least 1")
    if options.replay is not None:
        replay(options.replay)
    else:
        soak(range(options.first_seed, options.first_seed + options.schedules), options.processes)


if __name__ == "__main__":
    main()
