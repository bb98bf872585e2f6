"""What a client gets when the same faults strike Baton's handoff and SGLang's own, with a spare worker.

Both sides' timers for giving up a peer are cut to `TIMER`, from 30 s, so that a stall can outlast them.
"""

import asyncio
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import aiohttp
import orjson
import psutil
import typer

from benchmarks.sglang_backend import hooks
from benchmarks.sglang_backend.deployments import DEPLOYMENTS, OPTIONS
from orchestrator.tools.client.capabilities import prose
from workers.checkpoint.files import locate

TIMER = 3
VARIABLES = {
    "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE_TIMEOUT": str(TIMER),
    "BATON_LEASE_SECONDS": str(TIMER),
    "BATON_SILENCE_SECONDS": str(TIMER),
    "BATON_PROBE_SECONDS": "0",  # A probe's handoff would take a fault.
}
# The long prompt fits only with some of the short one's pages, so those are used again, as on a busy server.
SMALL_POOL = {"max_total_tokens": 768, "num_reserved_decode_tokens": 32}
SHORT, LONG = prose(random.Random(0), 200), prose(random.Random(1), 640)
TOKENS, TOLERANCE, PATIENCE = 16, 0.001, 60


@dataclass
class Answer:
    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    problem: str = "no answer"
    begun: asyncio.Event = field(default_factory=asyncio.Event)


class Trials:
    """Each public method is a fault, and gives the outcome for the client."""

    def __init__(self, http: aiohttp.ClientSession, orders: Path) -> None:
        self._http, self._orders = http, orders
        self._quiet: dict[str, Answer] = {}

    async def record(self) -> None:
        """With no fault, each prompt has one answer, on whichever workers."""
        for prompt in (SHORT, LONG):
            self._quiet[prompt] = answer = await self._ask(prompt, Answer())
            again = await self._outcome(prompt)
            if answer.problem or again != "right":
                raise RuntimeError(f"with no fault: {answer.problem or again}")

    async def damaged_byte(self) -> str:
        (order := self._orders / hooks.DAMAGE).touch()
        outcome = await self._outcome(SHORT)
        assert not order.exists(), "the fault did not strike"
        return outcome

    async def stall_past_the_timers(self) -> str:
        asked = await self._held()
        await asyncio.sleep(2 * TIMER)
        self._go_on()
        return await asked

    async def cancel_in_mid_transfer(self) -> str:
        return await self._cancel(TIMER / 6)

    async def cancel_in_a_stall_past_the_timers(self) -> str:
        """A late write can do harm only if the next request has its pages, so the outcome tells that too."""
        (file := self._orders / hooks.TARGETS).unlink()
        # SGLang may take 4 s to notice that a client has gone.
        outcome = await self._cancel(4 * TIMER)
        held, *later = (set(line.split()) for line in file.read_text().splitlines())
        return f"{outcome} ({'with' if any(held & each for each in later) else 'without'} those pages)"

    async def killed_prefill_worker(self) -> str:
        asked = await self._held()
        async with self._http.get("/status") as reply:
            rows = (await reply.json())["workers"] if reply.ok else []
        # Baton's source is the worker with a lease. SGLang's is the one that is held.
        sources = [row["pid"] for row in rows if row["role"] == "prefill" and row["pages"]["pinned"]]
        _kill(psutil.Process(sources[0]) if rows else self._server(hooks.HELD))
        self._go_on()
        return await asked

    async def killed_decode_worker(self) -> str:
        answer = Answer()
        asked = asyncio.create_task(self._outcome(SHORT, answer))
        await answer.begun.wait()
        _kill(self._server(hooks.RECEIVER))
        assert len(answer.logprobs) < TOKENS, "the fault came too late"
        return await asked

    async def _cancel(self, seconds: float) -> str:
        """The outcome is that of the next request, during which the cancelled one's transfer goes on."""
        (await self._held()).cancel()
        await asyncio.sleep(seconds)
        answer = Answer()
        asked = asyncio.create_task(self._outcome(LONG, answer))
        if seconds > TIMER:
            # A server that keeps the pages from the next request cannot begin its answer.
            with suppress(TimeoutError):
                await asyncio.wait_for(answer.begun.wait(), PATIENCE / 3)
        self._go_on()
        return await asked

    async def _held(self) -> asyncio.Task[str]:
        (self._orders / hooks.HOLD).touch()
        asked = asyncio.create_task(self._outcome(SHORT))
        async with asyncio.timeout(PATIENCE):
            while not (self._orders / hooks.HELD).exists():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        return asked

    def _go_on(self) -> None:
        (self._orders / hooks.HELD).unlink()

    def _server(self, file: str) -> psutil.Process:
        """The SGLang server, or Baton's worker, whose scheduler has signed this file."""
        scheduler = psutil.Process(int((self._orders / file).read_text()))
        return next(
            each
            for each in scheduler.parents()
            if "sglang.launch_server" in each.cmdline() or each.cmdline()[0].startswith("ray::")
        )

    async def _outcome(self, prompt: str, answer: Answer | None = None) -> str:
        got, quiet = await self._ask(prompt, answer or Answer()), self._quiet[prompt]
        if got.problem:
            return got.problem
        if got.text != quiet.text:
            return "wrong text"
        apart = max(abs(a - b) for a, b in zip(got.logprobs, quiet.logprobs, strict=True))
        return "right" if apart <= TOLERANCE else "wrong logprobs"

    async def _ask(self, prompt: str, answer: Answer) -> Answer:
        body = {"model": "model", "prompt": prompt, "max_tokens": TOKENS, "temperature": 0}
        body |= {"ignore_eos": True, "logprobs": 1, "stream": True}
        try:
            async with asyncio.timeout(PATIENCE), self._http.post("/v1/completions", json=body) as reply:
                if not reply.ok:
                    print(await reply.text(), file=sys.stderr)
                answer.problem = await _read(reply, answer) if reply.ok else "error"
        except TimeoutError:
            answer.problem = f"no end in {PATIENCE} s"
        except aiohttp.ClientError:
            answer.problem = "cut off"
        answer.begun.set()
        return answer


async def _read(reply: aiohttp.ClientResponse, answer: Answer) -> str:
    """What went wrong, if the stream shows it."""
    async for line in reply.content:
        if line.startswith(b"data: {"):
            if "error" in (event := orjson.loads(line[6:])):
                print(event, file=sys.stderr)
                return "error"
            for choice in event["choices"]:
                answer.text += choice["text"]
                answer.logprobs += (choice.get("logprobs") or {}).get("token_logprobs", [])
            if len(answer.logprobs) > 1:  # The first comes from the prefill worker.
                answer.begun.set()
    return "" if len(answer.logprobs) == TOKENS else "cut off"


def _kill(server: psutil.Process) -> None:
    assert psutil.Process() in server.parents()
    for process in [*server.children(recursive=True), server]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


Fault = Callable[[Trials], Awaitable[str]]
REPEATED: list[Fault] = [
    Trials.damaged_byte,
    Trials.stall_past_the_timers,
    Trials.cancel_in_mid_transfer,
    Trials.cancel_in_a_stall_past_the_timers,
]


async def strike(name: str, url: str, orders: Path, faults: list[Fault]) -> None:
    async with aiohttp.ClientSession(url) as http:
        await (trials := Trials(http, orders)).record()
        for fault, count in Counter(faults).items():
            outcomes = Counter([await fault(trials) for _ in range(count)])
            found = ", ".join(f"{outcome} {times} of {count}" for outcome, times in outcomes.items())
            print(f"{name:8}{fault.__name__.replace('_', ' '):38}{found}", flush=True)


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    trials: Annotated[int, typer.Option(min=1, help="Of each fault but the kills.")] = 3,
    only: Annotated[str | None, typer.Option(help="baton or sglang.")] = None,
    decode: Annotated[
        int | None, typer.Option(help="2 for the killed decode worker, 1 for the rest.")
    ] = None,
    fault: Annotated[str, typer.Option(help="Only the faults with this in their names.")] = "",
) -> None:
    folder = str(locate(model, weights=True).path)
    parts: dict[tuple[int, int], list[Fault]] = {
        (2, 1): [*REPEATED * trials, Trials.killed_prefill_worker],
        (1, 2): [Trials.killed_decode_worker],
    }
    for name in [only] if only else DEPLOYMENTS:
        for pools, every in parts.items():
            faults = [each for each in every if fault.replace(" ", "_") in each.__name__]
            if not faults or decode not in (None, pools[1]):
                continue
            with tempfile.TemporaryDirectory() as orders:
                variables = VARIABLES | {hooks.ORDERS: orders}
                with DEPLOYMENTS[name](folder, *pools, OPTIONS | SMALL_POOL, variables) as url:
                    asyncio.run(strike(name, url, Path(orders), faults))


if __name__ == "__main__":
    typer.run(main)
