"""The long run on real processes: `python -m tests.chaos.soak`. Exits with 1 if anything went amiss."""

import argparse
import asyncio
import itertools
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.chaos import islands
from tests.chaos.mayhem import Mayhem, repertoire
from tests.chaos.pool import pool
from tests.chaos.workload import Crowd, record, write_model
from tests.support.network import isolate

GROWTH = 0.05
"""Memory is flat if a process's peak in the last quarter of a run is no further above that of the second."""


def soak(model, scripts, transport, requests, count, seed, growth=GROWTH):
    """Returns the outcomes, the faults that struck, and what went amiss."""
    apart = transport == "grpc" and islands.possible()
    kinds = repertoire(transport, apart=apart)
    # Signals and partitions take seconds each, so the rounds after the first have only the other faults.
    again = itertools.cycle(fault for fault in kinds if fault[1] not in ("trap", "partition"))
    faults = list(itertools.islice(itertools.chain(kinds, again), count))
    with pool(model, transport=transport, islanders=[1] * apart, cache_tokens=4096) as made:
        crowd = Crowd(made.url, scripts)
        veterans = {node: [] for node in made.nodes.values() if node.slot == 0}

        def take_stock():
            for node, sizes in veterans.items():
                sizes.append(node.resident_bytes())
            print(f"{transport}: {made.struck.total()} faults, {dict(crowd.outcomes)}", file=sys.stderr)

        mayhem = Mayhem(made, crowd, seed)
        asyncio.run(mayhem.run(faults, answers=requests, after_fault=take_stock))
        made.heal()
        amiss = mayhem.amiss()
        for node, sizes in veterans.items():
            quarter = len(sizes) // 4
            early, late = max(sizes[quarter : 2 * quarter]), max(sizes[3 * quarter :])
            print(f"{transport}: {node.role} memory, {early / 2**20:.0f} MiB then {late / 2**20:.0f} MiB")
            if late > early * (1 + growth):
                amiss.append(f"the memory of {node.id} grew")
        resumed = made.metric("baton_request_retries_total")
        print(
            f"{transport}: {resumed:.0f} requests resumed, {mayhem.false_alarms} false alarms, no page lost"
        )
    return crowd.outcomes, made.struck, amiss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transports", nargs="+", choices=["nixl", "grpc"], default=["nixl", "grpc"])
    parser.add_argument("--requests", type=int, default=5000, help="for each transport")
    parser.add_argument("--faults", type=int, default=100, help="for each transport")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    isolate()
    outcomes, struck, amiss = Counter(), Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder))
        with pool(model, 0, 1, hasty=False) as quiet:
            scripts = asyncio.run(record(quiet, model, 16, 4, asides=12))
        for transport in args.transports:
            found = soak(model, scripts, transport, args.requests, args.faults, args.seed)
            outcomes, struck, amiss = outcomes + found[0], struck + found[1], amiss + found[2]
    kinds = Counter(name.split(" at ")[0] for name in struck.elements())
    print(f"{outcomes.total()} requests: {dict(outcomes)}\n{struck.total()} faults: {dict(kinds)}")
    print(*amiss[:20], sep="\n")
    return bool(amiss)


if __name__ == "__main__":
    sys.exit(main())
