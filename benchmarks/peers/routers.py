"""What a router costs before a mock worker: its CPU for a streamed token, and the latency that it adds.

Baton and Dynamo render and tokenize the prompt and detokenize the answer. vllm-router only passes bytes on.
The CPU is that of the router's process, with each request's own work. The client checks every answer.
"""

import asyncio
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
from tokenizers import Tokenizer

from benchmarks.peers.installed import PYTHON, require
from benchmarks.peers.results import BATON, DYNAMO, NO_ROUTER, VLLM_ROUTER, Figures
from benchmarks.ports import free_port
from benchmarks.servers import cpu_seconds, started
from orchestrator.tools.client.answer import Answer
from orchestrator.tools.client.capabilities import prose

STREAMS = 16, 128
INPUT_WORDS, OUTPUT_TOKENS, STEP_SECONDS = 192, 200, 0.02
LOAD = f"{INPUT_WORDS} words in and {OUTPUT_TOKENS} tokens out, one each {STEP_SECONDS * 1e3:g} ms"
_LONE_REQUESTS = 100


@dataclass(frozen=True)
class Router:
    url: str
    process: psutil.Process | None


@contextmanager
def _no_router(script: Path) -> Iterator[Router]:
    port = free_port()
    with started(
        ["python", "-m", "benchmarks.peers.mocks.openai_worker", str(script), str(port)], {}
    ) as mock:
        mock.wait_for(f"http://127.0.0.1:{port}/health")
        yield Router(f"http://127.0.0.1:{port}", None)


@contextmanager
def _baton(script: Path) -> Iterator[Router]:
    port = free_port()
    with started(["python", "-m", "benchmarks.peers.mocks.baton", str(script), str(port)], {}) as driver:
        driver.wait_for(f"http://127.0.0.1:{port}/health")
        family = psutil.Process(driver.process.pid).children(recursive=True)
        (process,) = (each for each in family if "baton:router" in " ".join(each.cmdline()))
        yield Router(f"http://127.0.0.1:{port}", process)


@contextmanager
def _dynamo(script: Path) -> Iterator[Router]:
    python, port = require(PYTHON), free_port()
    variables = {
        "DYN_DISCOVERY_BACKEND": "file",
        "DYN_FILE_KV": str(script.with_name("dynamo")),
        "DYN_EVENT_PLANE": "zmq",
        "DYN_LOG": "warn",
        "DYN_RUNTIME_NUM_WORKER_THREADS": "1",  # It takes less CPU so.
        **{
            f"DYN_{name}_HOST": "127.0.0.1"
            for name in ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE", "SYSTEM")
        },
    }
    worker = [python, "-P", str(Path(__file__).with_name("mocks") / "dynamo_worker.py"), str(script)]
    front_end = [python, "-m", "dynamo.frontend", "--http-host=127.0.0.1", f"--http-port={port}"]
    with started(worker, variables), started([*front_end, "--router-mode=round-robin"], variables) as router:
        router.wait_for(f"http://127.0.0.1:{port}/v1/models/model")
        yield Router(f"http://127.0.0.1:{port}", psutil.Process(router.process.pid))


@contextmanager
def _vllm_router(script: Path) -> Iterator[Router]:
    program, port = require(PYTHON.with_name("vllm-router")), free_port()
    command = [program, "--host=127.0.0.1", f"--port={port}", "--policy=round_robin", "--log-level=error"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    with _no_router(script) as mock, started([*command, "--worker-urls", mock.url], {}) as router:
        router.wait_for(f"http://127.0.0.1:{port}/health")
        yield Router(f"http://127.0.0.1:{port}", psutil.Process(router.process.pid))


ROUTERS: dict[str, Callable[[Path], AbstractContextManager[Router]]] = {
    NO_ROUTER: _no_router,
    BATON: _baton,
    DYNAMO: _dynamo,
    VLLM_ROUTER: _vllm_router,
}


def measure(system: str, model: Path, rounds: int) -> Iterator[Figures]:
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokens = tokenizer.encode(prose(random.Random(0), OUTPUT_TOKENS)).ids[:OUTPUT_TOKENS]
    pieces = [tokenizer.decode([token]) for token in tokens]
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.json")
        script.write_text(
            json.dumps(
                {"model": str(model), "tokens": tokens, "pieces": pieces, "step_seconds": STEP_SECONDS}
            )
        )
        with ROUTERS[system](script) as router:
            asyncio.run(_ask(router.url, pieces[:10], clients=max(STREAMS)))
            for _ in range(rounds):
                yield _round(router, pieces)


def _round(router: Router, pieces: list[str]) -> Figures:
    waits = asyncio.run(_ask(router.url, pieces[:1], clients=1, each=_LONE_REQUESTS))
    found = {"first_token_ms": statistics.median(waits) * 1e3}
    if process := router.process:
        for streams in STREAMS:
            before = cpu_seconds(process.pid)
            asyncio.run(_ask(router.url, pieces, clients=streams))
            spent = cpu_seconds(process.pid) - before
            found[f"token_us_at_{streams}"] = spent * 1e6 / (streams * len(pieces))
    return found


async def _ask(url: str, pieces: list[str], clients: int, each: int = 1) -> list[float]:
    """Each request's seconds to its first token. Replies are parsed at the end, to leave the cores free."""
    chance, waits, replies = random.Random(), [], []
    first = json.dumps(pieces[0]).encode()

    async def client(http: aiohttp.ClientSession) -> None:
        for _ in range(each):
            messages = [{"role": "user", "content": prose(chance, INPUT_WORDS)}]
            body = {"model": "model", "messages": messages, "max_tokens": len(pieces), "stream": True}
            began, head = time.perf_counter(), b""
            async with http.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as reply:
                while first not in head and not reply.content.at_eof():
                    head += await reply.content.readany()
                waits.append(time.perf_counter() - began)
                replies.append(head + await reply.content.read())

    # On a connection that is used again, Dynamo's first token often comes 40 ms late.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector) as http:
        await asyncio.gather(*(client(http) for _ in range(clients)))
    for reply in replies:
        answer = Answer()
        for line in reply.splitlines():
            if line.startswith(b"data: {"):
                answer.take(json.loads(line[6:]), 0)
        if answer.content != "".join(pieces):
            raise RuntimeError(f"an answer is not the mock's: {reply[-500:]!r}")
    return waits
