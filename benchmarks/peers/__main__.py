"""Runs the chosen parts, prints each round as it ends, and then prints the tables.

One deployment runs at a time, so that none shares the cores with another's idle processes. It is started
once for all of its rounds, each of which has new prompts.
"""

import asyncio
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.peers import deployments, report, routers
from benchmarks.peers.deployments import CORES, GRANITE, SMOLLM2, Deployment
from benchmarks.peers.installed import LLAMA_SERVER, ROOT, NotInstalled
from benchmarks.peers.load import LIMITS, count_handoffs, measure
from benchmarks.peers.results import BATON, Figures, Result, Results
from orchestrator.tools.bench.figures import figures, latencies
from orchestrator.tools.bench.workload import Workload
from workers.checkpoint.files import locate

PARTS = "chat", "agent", "granite", "routers", "drafting", "handoff"
SYSTEMS = "baton", "vllm", "pair", "llama.cpp", "dynamo", "vllm-router"
_LLAMAS = "f32", "f16", "bf16"
_PROMPT_SLACK = 8


@dataclass(frozen=True)
class Load:
    part: str
    model: str
    workload: Workload
    rounds: int

    def __str__(self) -> str:
        work = self.workload
        return (
            f"{Path(self.model).name} on {CORES} cores, {work.sessions} requests from "
            f"{work.clients} clients, {work.input_tokens:,} tokens in and {work.output_tokens} out"
        )


class Run:
    def __init__(self, results: Results) -> None:
        self.results = results
        self.failed = False

    def serve(self, deployment: Deployment, loads: list[Load]) -> None:
        """`loads` are of one model."""
        began = time.monotonic()
        pending = [Result(load.part, deployment.system, deployment.setting, str(load)) for load in loads]
        with self._noting_problems(pending), deployment.start(_folder(loads[0].model)) as urls:
            asyncio.run(
                measure(urls, replace(loads[0].workload, sessions=2, input_tokens=192, output_tokens=8))
            )
            for load in loads:
                self._record(pending[0], _serving_rounds(urls, load, pending[0]))
                del pending[0]
        print(f"That took {time.monotonic() - began:.0f} s, with the start.", flush=True)

    def fastest(self, settings: list[Deployment], trial: Load) -> Deployment:
        """Of one system's settings. A trial whose result was kept is not run again."""

        def speeds() -> dict[str, float]:
            tried = self.results.finished(trial.part, settings[0].system)
            return {each.setting: each.median(report.SPEED) for each in tried}

        for each in settings:
            if len(settings) > 1 and each.setting not in speeds():
                self.serve(each, [trial])
        return max(settings, key=lambda each: speeds().get(each.setting, 0))

    def add(self, result: Result, rounds: Callable[[], Iterable[Figures]]) -> None:
        with self._noting_problems([result]):
            self._record(result, rounds())

    def _record(self, result: Result, rounds: Iterable[Figures]) -> None:
        for number, found in enumerate(rounds, 1):
            result.rounds.append(found)
            self.results.save(result)
            shown = ", ".join(f"{name} {value:.2f}" for name, value in found.items())
            print(f"{result.part}, round {number}, {result.name}: {shown}", flush=True)

    @contextmanager
    def _noting_problems(self, pending: list[Result]) -> Iterator[None]:
        """The others' figures are still worth their minutes."""
        try:
            yield
        except Exception as error:
            missing = isinstance(error, NotInstalled)
            self.failed |= not missing
            for result in pending:
                result.problem = str(error) if missing else f"FAILED: {type(error).__name__}: {error}"
                self.results.save(result)
                print(f"{result.part}, {result.name}: {result.problem}", flush=True)


def _serving_rounds(urls: list[str], load: Load, result: Result) -> Iterator[Figures]:
    handoffs: list[float] = []

    def note_handoffs() -> None:
        if result.system == BATON:
            handoffs.append(count_handoffs(urls[0]))

    for _ in range(load.rounds):
        sessions = asyncio.run(measure(urls, load.workload, on_start=note_handoffs))
        note_handoffs()
        found = figures(sessions, LIMITS)
        if abs(found["input_tokens"] / found["requests"] - load.workload.input_tokens) > _PROMPT_SLACK:
            raise RuntimeError(f"the prompts were not of the length asked for: {found}")
        for kind, values in latencies(sessions).items():
            result.latencies[kind] = sorted(result.latencies.get(kind, []) + values)
        yield {
            report.SPEED: found["output_tokens_per_second"],
            report.FIRST_TOKEN: found["latency"]["first_token"]["p50"] * 1e3,
            "gap_p50_ms": found["latency"]["gap"]["p50"] * 1e3,
            report.GAP: found["latency"]["gap"]["p99"] * 1e3,
        } | ({report.HANDOFFS: handoffs[-1] - handoffs[-2]} if handoffs else {})


def _drafting_rounds(rounds: int) -> Iterator[Figures]:
    from benchmarks.drafting import ratios

    found = ratios(SMOLLM2, rounds)
    return ({kind: values[number] for kind, values in found.items()} for number in range(rounds))


def _handoff_rounds(rounds: int) -> Iterator[Figures]:
    from benchmarks import handoff

    return ({"ratio": handoff.measure().ratio} for _ in range(rounds))


def _folder(model: str) -> Path:
    return locate(model, weights=True).path


def _chosen(text: str, known: tuple[str, ...]) -> set[str]:
    chosen = set(text.replace(",", " ").split())
    if unknown := chosen - set(known):
        raise typer.BadParameter(f"{min(unknown)!r} is none of {', '.join(known)}.")
    return chosen


def main(
    parts: Annotated[str, typer.Option(help="With none, only the tables are made.")] = ",".join(PARTS),
    systems: str = ",".join(SYSTEMS),
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    side_rounds: Annotated[int | None, typer.Option(min=1, help="For agent and granite.")] = None,
    requests: Annotated[int, typer.Option(min=1, help="In a round of chat. Granite gets a third.")] = 48,
    agents: Annotated[int, typer.Option(min=1, help="The clients of agent, with a request each.")] = 2,
    baton: Annotated[
        list[str] | None,
        typer.Option(help="Flags for `baton serve`. Repeat to compare. By default three layouts."),
    ] = None,
    vllm_step_tokens: Annotated[
        list[int] | None, typer.Option(help="Repeat to compare. By default 192, 1024 and in chat 32.")
    ] = None,
    llama: Annotated[
        list[str] | None,
        typer.Option(help="f32, f16 or bf16, then llama-server's flags. Repeat to try each."),
    ] = None,
    llama_server: Annotated[Path, typer.Option(help="Another build of llama.cpp.")] = LLAMA_SERVER,
    saved: Annotated[Path, typer.Option("--json", dir_okay=False)] = ROOT / "build/bench.json",
    keep: Annotated[bool, typer.Option(help="Add to the results in --json.")] = False,
    picture: Annotated[Path, typer.Option("--plot", dir_okay=False)] = ROOT / "build/peers.svg",
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are ended too.
    wanted, present = _chosen(parts, PARTS), _chosen(systems, SYSTEMS)
    run = Run(Results(saved, keep=keep or not wanted))
    loads = [
        Load("chat", SMOLLM2, Workload("fixed", 16, requests, 192, 64), rounds),
        Load("agent", SMOLLM2, Workload("fixed", agents, agents, 4000, 200), side_rounds or rounds),
        Load("granite", GRANITE, Workload("fixed", 16, -(-requests // 3), 192, 64), side_rounds or rounds),
    ]
    layouts = baton or [f"--prefill-cores {CORES // 2}", "--prefill 2", "--prefill 1"]
    steps = vllm_step_tokens or [192, 1024, 32]
    llamas = [deployments.llama_cpp(llama_server.absolute(), each, 16, 4352) for each in llama or _LLAMAS]
    if "llama.cpp" in present and wanted & {load.part for load in loads}:
        llamas = [run.fastest(llamas, Load("trial", SMOLLM2, Workload("fixed", 16, 16, 192, 64), 1))]
    by_system = {
        "baton": [deployments.baton(each, in_all_loads=each in layouts[:2]) for each in layouts],
        "llama.cpp": llamas,
        "vllm": [deployments.one_vllm(each, in_all_loads=each in steps[:2]) for each in steps],
        "pair": [deployments.vllm_pair()],
    }
    for model in (SMOLLM2, GRANITE):
        for deployment in (each for name, found in by_system.items() if name in present for each in found):
            allowed = wanted if deployment.in_all_loads else wanted & {"chat"}
            if its_loads := [load for load in loads if load.model == model and load.part in allowed]:
                run.serve(deployment, its_loads)
    if "routers" in wanted:
        for system in routers.ROUTERS:
            if system.lower() in present or system.lower() not in SYSTEMS:
                result = Result("routers", system, load=routers.LOAD)
                run.add(result, partial(routers.measure, system, _folder(SMOLLM2), rounds))
    for part, own_rounds in (("drafting", _drafting_rounds), ("handoff", _handoff_rounds)):
        if part in wanted:
            run.add(Result(part, BATON, load="ratios, side by side"), partial(own_rounds, rounds))
    print(f"\n{report.tables(run.results)}")
    if found := run.results.finished("chat"):
        picture.parent.mkdir(parents=True, exist_ok=True)
        picture.write_text(report.picture(found), encoding="utf-8")
        print(f"\nWrote {picture}")
    raise typer.Exit(int(run.failed))


if __name__ == "__main__":
    typer.run(main)
