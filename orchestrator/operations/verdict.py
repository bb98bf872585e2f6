"""Whether Baton can serve, and if not, why: the first lines of the status page and of `baton status`."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from orchestrator.operations.findings import describe_pool

_MAX_LISTED = 5
"""Of workers with a problem. The table of workers has them all."""
_JUST_LOST_SECONDS = 60


class Problem(NamedTuple):
    level: Literal["warning", "note"]
    text: str


def verdict(seen: Mapping[str, Any], router_ready: bool) -> dict[str, Any]:
    """`seen` is the rest of the overview."""
    causes_first = _of_failed_starts, _of_replicas, _of_pools, _of_requests, _of_setup
    found = [problem for source in causes_first for problem in source(seen)]
    found.sort(key=lambda problem: problem.level == "note")
    warnings = sum(problem.level == "warning" for problem in found)
    if cause := _why_not(seen, router_ready):
        state, summary = "down", f"Baton cannot serve: {cause}."
    elif warnings:
        state, summary = "degraded", f"Baton can serve, with {_count(warnings, 'warning')}."
    else:
        state, summary = "serving", "Baton can serve."
    return {"state": state, "summary": summary, "problems": [problem._asdict() for problem in found]}


def _why_not(seen: Mapping[str, Any], router_ready: bool) -> str:
    # A router goes on counting a worker that hangs until it has missed several polls.
    ready = [worker for worker in seen["workers"] if worker["state"] in ("ready", "slow")]
    decoders = [worker for worker in ready if worker["role"] == "decode"]
    if not decoders:
        return "no decode worker is ready"
    if all(worker["needs_handoff"] for worker in decoders):
        if decoders == ready:
            return "no prefill worker is ready, and these decode workers cannot compute a prompt"
        if not router_ready:
            return "no prefill worker that this router has found matches the decode workers"
    return "" if router_ready else "this router is still waiting for its workers"


def _of_failed_starts(seen: Mapping[str, Any]) -> Iterator[Problem]:
    for role, pool in seen.get("pools", {}).items():
        if cause := pool["failure"].rstrip("."):
            then = "Serve has stopped trying." if pool["given_up"] else "Serve tries again."
            yield Problem("warning", f"A {role} worker failed to start: {cause}. {then}")


def _of_replicas(seen: Mapping[str, Any]) -> Iterator[Problem]:
    slow = [worker for worker in seen["workers"] if worker["state"] == "slow"]
    texts = [
        f"{_name(each)} is {each['state']}: {each['reason']}."
        for each in (*seen["unready"], *slow, *seen["routers"])
        if each["state"] not in ("ready", "leaving")
    ]
    earlier = 0
    for each in seen["lost"]:
        pool, ago = seen.get("pools", {}).get(each["role"]), seen["now"] - each["at"]
        if ago < _JUST_LOST_SECONDS or (pool and pool["ready"] < pool["target"]):
            when = f"{ago:.0f} s" if ago < 120 else f"{ago / 60:.0f} minutes"
            texts.append(f"{_name(each)} was lost {when} ago: {each['reason']}.")
        else:
            earlier += 1
    yield from (Problem("warning", text) for text in texts[:_MAX_LISTED])
    if more := len(texts[_MAX_LISTED:]):
        yield Problem("warning", f"The table of workers and routers has {_count(more, 'more problem')}.")
    if earlier:
        yield Problem("note", f"Workers or routers that were lost earlier: {earlier}. The table lists them.")


def _of_pools(seen: Mapping[str, Any]) -> Iterator[Problem]:
    for role, pool in seen.get("pools", {}).items():
        if pool["ready"] < pool["target"] and not pool["failure"]:
            text = f"The {role} pool has {describe_pool(pool)}."
            if pool["unplaced"]:
                yield Problem(
                    "warning", f"{text} If that lasts, `ray status` says which resources are lacking."
                )
            else:
                growing = pool["ready"] and pool["ready"] + pool["starting"] >= pool["target"]
                yield Problem("note" if growing else "warning", text)


def _of_requests(seen: Mapping[str, Any]) -> Iterator[Problem]:
    lately = seen["history"]["last_minute"]
    among = f"of {_count(lately['requests'], 'request')}"
    if lately["failed"]:
        yield Problem("warning", f"{lately['failed']} {among} failed in the last minute.")
    if lately["refused"]:
        text = f"{lately['refused']} {among} got 429 in the last minute, for a full queue or a key's limit."
        yield Problem("warning" if lately["peak_queued"] else "note", text)
    for role, count in seen["queued"].items():
        if count:
            yield Problem(
                "note", f"The queue has {_count(count, 'request')} for the {role} pool, which is full."
            )


def _of_setup(seen: Mapping[str, Any]) -> Iterator[Problem]:
    if seen.get("keys_file_broken"):
        yield Problem(
            "warning", "The keys file cannot be used, so older keys hold. The routers' logs say why."
        )
    if error := seen.get("history_error"):
        yield Problem("warning", f"{error}, so the figures of the other routers are old or missing.")
    if "scaling_error_since" in seen:
        text = f"The pools' sizes are unknown, and cannot be changed. {seen['scaling_error']}"
        yield Problem("warning", text)


def _name(row: Mapping[str, Any]) -> str:
    return f"{row['id']} on {row['host']}" if row["host"] else str(row["id"])


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
