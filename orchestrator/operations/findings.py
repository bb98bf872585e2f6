"""Reads checkups, and says what to fix."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

_GPU_SHARED_MEMORY = 16 * 2**30
_FULL_BYTES, _LOW_BYTES = 100 * 2**20, 2 * 2**30
_SLOW_BYTES_A_SECOND = 1e8
_TELLING_BYTES = 8 * 2**20
_ROUND_TRIP_SECONDS = 0.5
"""A probe below `_TELLING_BYTES` measures a round trip rather than the link, and may take this long."""
_SLOW_FACTOR, _NOISE_SECONDS = 4, 0.1
"""A pair is also slow if it takes so many times as long as the fastest like it, and so much longer."""
_LINK_SHARE, _READ_OVERHEAD_SECONDS = 0.25, 0.01
"""Reads should reach this share of their link's rate, with so long allowed for starting and ending them."""
_PROBE_CHECKS = {
    "own": "differed from its first ones, or were not finite",
    "handoff": "differed when a prefill worker computed the prompt",
    "peers": "differed from those of most other workers",
}
_TCP_ADVICE = (
    "Put both pools in one pod, on GPUs that reach each other (`nvidia-smi topo -p2p r`), or give both "
    "an RDMA device. Check that UCX_TLS leaves these in. `--transport grpc` accepts TCP."
)
_LINK_ADVICE = (
    "Ask again while the workers are idle. On GPUs, see in `nvidia-smi topo -m` whether the path crosses "
    "between CPUs, and check PCIe's ACS and, for RDMA, GPUDirect."
)
_WRONG_ADVICE = "The workers' logs have the details. Test the devices and memory of those that they name."


class Finding(NamedTuple):
    level: Literal["ok", "warning", "fault"]
    subject: str
    text: str


def of_machine(subject: str, machine: Mapping[str, Any]) -> Iterator[Finding]:
    gpus, shared = machine["gpus"], machine["shared_memory_bytes"]
    if gpus:
        yield Finding("ok", subject, f"GPUs: {', '.join(gpus)}")
    elif machine["gpu_devices"]:
        advice = "Install a CUDA build of torch that fits the driver, and check CUDA_VISIBLE_DEVICES."
        yield Finding("warning", subject, f"There are NVIDIA devices, but torch sees no GPU. {advice}")
    else:
        yield Finding("ok", subject, "No GPU: the model runs on the CPU.")
    if problem := machine["nixl_problem"]:
        advice = "Pages will travel over gRPC. Reinstall nixl, and check UCX_TLS and UCX_NET_DEVICES."
        yield Finding("warning", subject, f"NIXL does not start ({problem}). {advice}")
    else:
        yield Finding(
            "ok", subject, f"NIXL starts, {'with' if machine['rdma'] else 'without'} an RDMA device."
        )
    if machine["rdma"] and not machine["can_lock_memory"]:
        advice = "Give the container the IPC_LOCK capability, or set `ulimit -l unlimited`."
        yield Finding("fault", subject, f"RDMA cannot lock the pages in memory. {advice}")
    size = f"/dev/shm has {shared / 2**30:.1f} GiB."
    if gpus and shared < _GPU_SHARED_MEMORY:
        yield Finding(
            "warning", subject, f"{size} Mount 16 GiB there: tensor-parallel ranks talk through it."
        )
    else:
        yield Finding("ok", subject, size)
    yield from (_of_disk(subject, disk) for disk in machine.get("disks", ()))


def _of_disk(subject: str, disk: Mapping[str, Any]) -> Finding:
    free = disk["free_bytes"]
    amount = f"{free / 2**30:.1f} GiB" if free >= 2**30 else f"{free / 2**20:.0f} MiB"
    room = "no inodes" if disk["out_of_inodes"] else amount
    text = f"The disk of {disk['path']} has {room} free, for {', '.join(disk['uses'])}."
    if free >= _LOW_BYTES and not disk["out_of_inodes"]:
        return Finding("ok", subject, text)
    if disk["needed_to_start"] and (free < _FULL_BYTES or disk["out_of_inodes"]):
        return Finding("fault", subject, f"{text} No new worker can start there. Free some space.")
    return Finding("warning", subject, f"{text} Free some space.")


def describe_pool(pool: Mapping[str, Any]) -> str:
    """A server of 0.1.0 gives only `ready` and `target`."""
    unplaced = pool.get("unplaced", 0)
    others = {
        "starting": pool.get("starting", 0) - unplaced,
        "waiting for a node": unplaced,
        "leaving": pool.get("leaving", 0),
    }
    more = ", ".join(f"{count} {state}" for state, count in others.items() if count)
    return f"{pool['ready']} of {pool['target']} ready" + (f" ({more})" if more else "")


def of_pool(role: str, pool: Mapping[str, Any]) -> Finding:
    subject, text = f"{role} pool", f"{describe_pool(pool)}."
    if pool["ready"] >= pool["target"]:
        return Finding("ok", subject, text)
    if pool["failure"]:
        advice = "Serve has stopped trying." if pool["given_up"] else "Serve tries again."
        return Finding("fault", subject, f"{text} A worker failed to start ({pool['failure']}). {advice}")
    advice = "See in `ray status` which resources are lacking." if pool["unplaced"] else "See `baton status`."
    return Finding("warning" if pool["ready"] else "fault", subject, f"{text} {advice}")


def of_pair(sink: str, pair: Mapping[str, Any], fastest_seconds: float) -> Finding:
    subject = f"{pair['source']} -> {sink}"
    if pair["error"]:
        advice = "Both need the same model, settings and cluster token, and open ports between them."
        return Finding("fault", subject, f"The handoff failed ({pair['error']}). {advice}")
    measured = f"{pair['bytes'] / 1e6:.1f} MB in {pair['seconds'] * 1e3:.1f} ms"
    # A worker of 0.1.0 tells nothing of its path.
    reason = f" ({pair['reason']})" if pair.get("reason") else ""
    text = f"{pair['transport']}: {measured}, {_speed(pair['bytes'] / pair['seconds'])}{reason}."
    if pair["fallback"] or pair.get("nixl_over_tcp"):
        return Finding("warning", subject, f"{text} NIXL has no direct path. {_TCP_ADVICE}")
    if (link := pair.get("link_bytes_a_second")) and pair["read_seconds"]:
        moved, seconds = pair["read_bytes"], pair["read_seconds"]
        text += f" The reads alone ran at {_speed(moved / seconds)}, on a link of {_speed(link)}."
        if moved >= _TELLING_BYTES and seconds > _READ_OVERHEAD_SECONDS + moved / (_LINK_SHARE * link):
            return Finding("warning", subject, f"{text} That is slow for this link. {_LINK_ADVICE}")
    beside_others = pair["seconds"] > max(_SLOW_FACTOR * fastest_seconds, fastest_seconds + _NOISE_SECONDS)
    allowed = pair["bytes"] / _SLOW_BYTES_A_SECOND if pair["bytes"] >= _TELLING_BYTES else _ROUND_TRIP_SECONDS
    if beside_others or pair["seconds"] > allowed:
        advice = (
            "Check the link and the workers' load, and that UCX_TLS and UCX_NET_DEVICES name the fast path."
        )
        return Finding("warning", subject, f"{text} That is slow. {advice}")
    return Finding("ok", subject, text)


def _speed(rate: float) -> str:
    return f"{rate / 1e9:.2f} GB/s" if rate >= 1e8 else f"{rate / 1e6:.1f} MB/s"


def of_checkup(checkup: Mapping[str, Any]) -> Iterator[Finding]:
    if checkup.get("saw_wrong_workers"):
        text = "Since the server started, a worker has left service for computing wrongly."
        yield Finding("warning", "workers", f"{text} {_WRONG_ADVICE}")
    if error := checkup.get("scaling_error"):
        yield Finding("warning", "pools", f"Their sizes were not checked. {error}")
    yield from (of_pool(role, pool) for role, pool in checkup.get("pools", {}).items())
    yield from of_workers(checkup["workers"])


def of_workers(reports: Sequence[Mapping[str, Any]]) -> Iterator[Finding]:
    if not reports:
        yield Finding("fault", "workers", "There are none. Look at the Serve view of Ray's dashboard.")
    fastest: dict[tuple[str, int], float] = {}
    for pair in (pair for report in reports for pair in report.get("pairs", ()) if not pair["error"]):
        fastest[_kind(pair)] = min(pair["seconds"], fastest.get(_kind(pair), pair["seconds"]))
    for report in reports:
        if problem := report.get("health_problem"):
            yield Finding("fault", report["id"], f"It is out of service: {problem}. Read its log.")
        for check, count in report.get("failed_probes", {}).items():
            if count:
                text = f"Its answers to probes {_PROBE_CHECKS.get(check, 'differed')} (count: {count})."
                yield Finding("warning", report["id"], f"{text} {_WRONG_ADVICE}")
        if reason := report.get("slow"):
            advice = "Check its machine for throttling and for other processes."
            yield Finding("warning", report["id"], f"It is slow, so the router avoids it: {reason}. {advice}")
        if "error" in report:
            yield Finding("fault", report["id"], f"It does not answer ({report['error']}). Read its log.")
        else:
            yield from of_machine(report["id"], report["machine"])
            yield from (of_pair(report["id"], p, fastest.get(_kind(p), 0.0)) for p in report["pairs"])


def _kind(pair: Mapping[str, Any]) -> tuple[str, int]:
    """Pairs of one kind should take about as long as each other."""
    return pair["transport"], pair["bytes"]
