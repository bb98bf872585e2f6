"""The long run on real processes: `python -m tests.chaos.soak`. Exits with 1 if anything went amiss."""

import argparse
import asyncio
import itertools
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from orchestrator.operations.samples import Samples
from tests.chaos import islands
from tests.chaos.mayhem import DISABLING, RESTART_REASONS, Mayhem, repertoire
from tests.chaos.pool import pool
from tests.chaos.soak_result import EVIDENCE, PROBE_CHECKS, Result
from tests.chaos.workload import Crowd, record, write_model
from tests.support.network import isolate

ANSWER_TOKENS = 16
"""No answer is shorter."""
AT_ONCE = 5
"""The faults in a round."""
PROBE_SECONDS = 2.0
PROGRESS_SECONDS = 60
GROWTH = 0.05
"""Memory is flat if a process's peak in the last quarter of a run is no further above that of the second."""


def record_scripts(model, conversations):
    with pool(model, 0, 1, hasty=False) as quiet:
        return asyncio.run(record(quiet, model, conversations, 4, asides=2, tokens=ANSWER_TOKENS))


def schedule(transport, count, apart):
    """The whole repertoire, and then the faults that take little time, over and over."""
    kinds = repertoire(transport, apart=apart)
    brief = [fault for fault in kinds if fault[1] not in (*DISABLING, "stop_reading")]
    return list(itertools.islice(itertools.chain(kinds, itertools.cycle(brief)), count))


def soak(model, scripts, transport, faults, requests, *, agents, seed=0, growth=GROWTH):
    lengths = [len(turn.expected.tokens) for script in scripts for turn in script]
    assert min(lengths) >= ANSWER_TOKENS, f"an answer has only {min(lengths)} tokens"
    apart = any(fault[1] == "partition" for fault in faults)
    settings = {"cache_tokens": 8192, "probe_seconds": PROBE_SECONDS}
    with pool(model, transport=transport, islanders=[1] * apart, **settings) as made:
        crowd = Crowd(made.url, scripts)
        mayhem = Mayhem(made, crowd, seed, AT_ONCE)
        memory = {node: [] for node in made.nodes.values() if node.slot == 0}
        pages, began = _pages(made), time.monotonic()

        def take_stock():
            for node, sizes in memory.items():
                sizes.append(node.resident_bytes())
            # The router keeps a departed worker's counters as they were last read.
            made.http.get("/metrics")

        async def run():
            running = asyncio.create_task(mayhem.run(faults, agents, requests, take_stock))
            while not running.done():
                await asyncio.wait([running], timeout=PROGRESS_SECONDS)
                progress = f"{made.struck.total()} of {len(faults)} faults, {dict(crowd.outcomes)}"
                print(f"{transport}: {time.monotonic() - began:.0f} s, {progress}", file=sys.stderr)
            await running

        asyncio.run(run())
        made.heal()
        kinds = Counter(_kind(name) for name in made.struck.elements())
        result = Result(crowd.outcomes, crowd.errors, kinds, mayhem.overlaps, lengths=lengths)
        result.amiss += mayhem.amiss()
        result.counts["false alarms"] = mayhem.false_alarms
        result.rows.append((f"Longest request, {transport}", f"{crowd.longest_seconds:.0f} s"))
        _add_counts(result, made, faults)
        _add_memory(result, transport, memory, growth)
        # Healing has seen that none is held, and so the rest are free or cached.
        if (left := _pages(made)) != pages:
            result.counts["lost pages"] = abs(sum(pages) - sum(left))
            result.amiss.append(f"the workers began with {pages} pages, and ended with {left}")
        if result.amiss:
            print(made.log()[-20_000:], file=sys.stderr)
    return result


def _kind(name):
    return name.partition(" at ")[0] if name.startswith("SIG") else name


def _pages(made):
    return sorted(sum(row["pages"].values()) for row in made.workers())


def _add_counts(result, made, faults):
    samples = Samples(made.http.get("/metrics").raise_for_status().text)

    def total(name, **labels):
        return round(samples.total(f"baton_{name}_total", **labels))

    def restarts(words):
        return sum(words in reason for reason in made.restarts)

    evidence = {
        "flipped": total("handoffs", outcome="damaged"),
        "lapsed": total("handoffs", outcome="lapsed"),
        "endless": restarts(RESTART_REASONS["lose_read"]),
        "engine crashed": restarts(RESTART_REASONS["crash_engine"]),
        "flipped at rest": total("damaged_pages"),
        "SIGSTOP": total("request_retries"),
    }
    result.counts.update({EVIDENCE[kind]: count for kind, count in evidence.items()})
    for role in {fault[0] for fault in faults if fault[1] == "flip_at_rest"}:
        if not total("damaged_pages", role=role):
            result.amiss.append(f"no {role} worker found the damage in its cache")
    result.probes.update({check: total("probes", check=check, outcome="same") for check in PROBE_CHECKS})
    differing = total("probes", outcome="different") + total("probes", outcome="broken")
    # The supervisor may restart such a worker before the router hears of it.
    wrong = max(total("wrong_workers"), restarts("computes wrongly"))
    result.counts.update({"differing probes": differing, "wrong workers": wrong})
    if differing or wrong:
        result.amiss.append(f"{differing} probes differed, and {wrong} healthy workers were taken out")


def _add_memory(result, transport, memory, growth):
    peaks = []
    for node, sizes in memory.items():
        quarter = len(sizes) // 4
        early, late = max(sizes[quarter : 2 * quarter or 1]), max(sizes[3 * quarter :])
        peaks.append(f"{node.role} {early / 2**20:.0f} → {late / 2**20:.0f}")
        if late > early * (1 + growth):
            result.amiss.append(f"the memory of {node.id} grew")
    result.rows.append((f"Peak memory in MiB, second quarter → last, {transport}", ", ".join(peaks)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transports", nargs="+", choices=["nixl", "grpc"], default=["nixl", "grpc"])
    parser.add_argument("--requests", type=int, default=5000, help="right answers, for each transport")
    parser.add_argument("--faults", type=int, default=100, help="for each transport")
    parser.add_argument("--agents", type=int, default=128, help="the requests in flight")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    isolate()
    result, began = Result(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder))
        scripts = record_scripts(model, 16)
        for transport in args.transports:
            faults = schedule(transport, args.faults, transport == "grpc" and islands.possible())
            options = {"agents": args.agents, "seed": args.seed}
            result += soak(model, scripts, transport, faults, args.requests, **options)
    result.rows.append(("Duration", f"{time.monotonic() - began:.0f} s"))
    problems = [*result.shortfalls(args.requests * len(args.transports)), *result.problems()]
    print(result.summary(), "", *problems[:20] or ["Nothing amiss."], sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
