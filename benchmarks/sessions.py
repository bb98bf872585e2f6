"""Agent sessions on 2 prefill and 2 decode workers, each a process, behind the serving dispatcher.

Prompts are token ids, so HTTP and tokenizing are left out. Each measurement has a salt of its own, and so
starts with cold caches.
"""

import asyncio
import itertools
import multiprocessing
import random
import statistics
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Literal
from unittest.mock import patch

import typer
import uvloop

from orchestrator.config.settings import Config
from orchestrator.operations.samples import Samples
from orchestrator.routing.dispatcher import Dispatcher
from orchestrator.routing.policy import Route, RouteQuery, RoutingPolicy
from transfer.rpc.credentials import Credentials
from workers.api.client import WorkerClient
from workers.api.request import Finish, Request, Sampling

CREDENTIALS = Credentials("benchmark")
ROLES: Sequence[Literal["prefill", "decode"]] = "prefill", "prefill", "decode", "decode"
CONTEXT = multiprocessing.get_context("spawn")
ANSWER_TOKENS, MORE_TOKENS = 50, 30
TOOL_SECONDS = 0.5
"""The longest that an agent takes between turns."""


class RoundRobin(RoutingPolicy):
    """Cycles through each pool's workers. They keep their caches, and pages still flow both ways."""

    def __init__(self) -> None:
        super().__init__()
        self._decisions = itertools.count()

    def route(self, query: RouteQuery) -> Route:
        decision = next(self._decisions)
        decode, prefill = (
            sorted(pool.members)[decision % len(pool.members)] for pool in (self.decode, self.prefill)
        )
        return Route(decode, (prefill,))


@dataclass(frozen=True)
class Turn:
    answer: list[int]
    cached_tokens: int
    first_token_seconds: float


def run_worker(
    config: Config, role: Literal["prefill", "decode"], pipe: Connection, model_seconds: Any
) -> None:
    from workers.engines.torch.runner import Runner
    from workers.server.worker import start_worker

    step = Runner.step

    def timed_step(*arguments: Any) -> Any:
        began = time.perf_counter()
        outputs = step(*arguments)
        with model_seconds.get_lock():
            model_seconds.value += time.perf_counter() - began
        return outputs

    async def serve() -> None:
        worker = await start_worker(config.worker(role, host="127.0.0.1", threads=1, credentials=CREDENTIALS))
        pipe.send((worker.id, worker.address))
        await asyncio.to_thread(pipe.poll, None)  # Until the other end closes.

    with patch.object(Runner, "step", timed_step):
        uvloop.run(serve())


@contextmanager
def started(target: Callable[..., None], config: Config, *arguments: Any) -> Iterator[dict[str, str]]:
    """The workers' addresses by id. `target` runs each, as `run_worker` does."""
    pipes, processes = [], []
    try:
        for role in ROLES:
            here, there = CONTEXT.Pipe()
            process = CONTEXT.Process(target=target, args=(config, role, there, *arguments))
            process.start()
            there.close()
            pipes.append(here)
            processes.append(process)
        yield dict(pipe.recv() for pipe in pipes)
    finally:
        for process in processes:
            process.kill()


@asynccontextmanager
async def routing(workers: Mapping[str, str], policy: RoutingPolicy) -> AsyncIterator[Dispatcher]:
    connect = partial(WorkerClient, credentials=CREDENTIALS)
    router = Dispatcher(max_requests=256, pools={"prefill": 2, "decode": 2}, connect=connect, policy=policy)
    try:
        await router.follow(workers)
        while not router.ready:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        yield router
    finally:
        await router.close()


def text(length: int, pick: random.Random) -> list[int]:
    return pick.choices(range(3, 256), k=length)


async def ask(router: Dispatcher, prompt: list[int], salt: str, tokens: int = ANSWER_TOKENS) -> Turn:
    began = time.perf_counter()
    (stream,) = router.generate(
        [Request("turn", prompt, tokens, Sampling(temperature=0), salt=salt.encode())]
    )
    with closing(stream):
        heard = [(output, time.perf_counter() - began) async for output in stream]
    (first, seconds), (last, _) = heard[0], heard[-1]
    if last.finish is not Finish.LENGTH:
        raise RuntimeError(f"a request failed: {last.error}")
    return Turn(
        [output.token for output, _ in heard if output.token is not None], first.cached_tokens, seconds
    )


async def bytes_moved(router: Dispatcher) -> float:
    return Samples((await router.metrics()).decode()).total("baton_transfer_bytes_total")


async def next_turn(router: Dispatcher, length: int) -> None:
    pick = random.Random(0)
    prompt, before = text(length, pick), await bytes_moved(router)
    prompt += (await ask(router, prompt, "next turn")).answer + text(MORE_TOKENS, pick)
    between = await bytes_moved(router)
    share = (await ask(router, prompt, "next turn")).cached_tokens / len(prompt)
    first, second = between - before, await bytes_moved(router) - between
    print(f"next turn: {share:.1%} of the prompt cached (target: at least 92%)")
    print(f"next turn: {second / first:.3f} of the first's {first:,.0f} bytes moved (target: at most 0.1)")


async def handoff_share(router: Dispatcher, length: int, model_seconds: Any) -> None:
    """All of the wait that is not a step of the model counts against the handoff, routing included."""
    waits, shares = [], []
    for number in range(3):
        before = model_seconds.value
        waits.append(
            (await ask(router, text(length, random.Random(0)), f"long {number}", 1)).first_token_seconds
        )
        shares.append(1 - (model_seconds.value - before) / waits[-1])
    wait, share = statistics.median(waits), statistics.median(shares)
    print(f"long prompt: {share:.2%} of {wait:.2f} s to the first token is handoff (target: under 3%)")


async def agents(
    router: Dispatcher, name: str, length: int, sessions: int, turns: int, clients: int
) -> float:
    """The median time to first token over all turns, first ones included."""
    waiting, waits = iter(range(sessions)), []

    async def client() -> None:
        for number in waiting:
            pick = random.Random(number)
            prompt = text(length, pick)
            for _ in range(turns):
                turn = await ask(router, prompt, name)
                waits.append(turn.first_token_seconds)
                prompt = [*prompt, *turn.answer, *text(MORE_TOKENS, pick)]
                await asyncio.sleep(pick.uniform(0, TOOL_SECONDS))

    await asyncio.gather(*(client() for _ in range(clients)))
    median = statistics.median(waits)
    print(f"agents, {name}: time to first token, median {median:.3f} s, mean {statistics.mean(waits):.3f} s")
    return median


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompt: int = 1200,
    long_prompt: int = 2000,
    sessions: int = 6,
    turns: int = 4,
    clients: int = 3,
    cache_tokens: int = 16384,
    always: bool = False,
) -> None:
    """With `--always`, even a short tail is handed off. `--cache-tokens` is each worker's."""
    config = Config(
        model=model, dtype="float32", cache_tokens=cache_tokens, handoff="always" if always else "auto"
    )
    model_seconds = CONTEXT.Value("d")

    async def measure(workers: Mapping[str, str]) -> None:
        workload = prompt, sessions, turns, clients
        async with routing(workers, RoutingPolicy()) as router:
            await next_turn(router, prompt)
            await handoff_share(router, long_prompt, model_seconds)
            if not sessions:
                return
            ours = await agents(router, "by cache and load", *workload)
        async with routing(workers, RoundRobin()) as router:
            theirs = await agents(router, "round robin", *workload)
        print(f"agents: ratio of the medians {ours / theirs:.2f} (target: at most 0.33)")

    with started(run_worker, config, model_seconds) as workers:
        uvloop.run(measure(workers))


if __name__ == "__main__":
    typer.run(main)
