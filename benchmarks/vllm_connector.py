"""Baton's connector beside vLLM's NixlConnector: one prefill and one decode engine each, with equal options.

Baton runs whole, with Ray, its router and digests. NixlConnector runs between two `vllm serve`, and this
client plays their proxy, so they pay for no extra hop. The two run one after the other, so that neither
is slowed by the other's idle processes. Run it in the environment that `make install-vllm` sets up.
"""

import asyncio
import json
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx
import typer

from benchmarks.ports import free_port
from benchmarks.servers import servers
from workers.checkpoint.files import locate

OPTIONS = {"block_size": 128, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 1 << 30}
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}


@dataclass(frozen=True)
class Deployment:
    url: str
    prefill_url: str | None = None
    """Set where the client is the proxy."""


@dataclass(frozen=True)
class Result:
    alone: float
    """Median seconds to the first token, one request at a time."""
    loaded: float
    """The same, with all requests sent at once."""
    tokens_per_second: float
    answers: list[list[int]]


@contextmanager
def baton(model: str) -> Iterator[Deployment]:
    command = ["baton", "serve", f"--model={model}", "--engine=vllm", "--handoff=always", "--threads=1"]
    common = [
        "--no-dashboard",
        "--served-model-name=model",
        "--dtype=float32",
        f"--vllm-options={json.dumps(OPTIONS)}",
    ]
    with servers([([*command, *common], {})]) as (url,):
        yield Deployment(url)


@contextmanager
def nixl_connector(model: str) -> Iterator[Deployment]:
    command = ["vllm", "serve", model, "--enforce-eager", f"--kv-transfer-config={json.dumps(NIXL)}"]
    command += ["--served-model-name=model", "--dtype=float32"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    channels = [{"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())} for _ in range(2)]
    with servers([(command, channel) for channel in channels]) as (prefill, decode):
        yield Deployment(decode, prefill)


async def ask(
    client: httpx.AsyncClient, to: Deployment, prompt: list[int], count: int
) -> tuple[float, list[int]]:
    """The seconds to the first token, and the tokens."""
    body: dict[str, Any] = {"model": "model", "prompt": prompt, "temperature": 0, "ignore_eos": True}
    began, first = time.perf_counter(), 0.0
    if to.prefill_url:
        handoff = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        reply = await client.post(f"{to.prefill_url}/v1/completions", json=body | handoff)
        body["kv_transfer_params"] = reply.raise_for_status().json()["kv_transfer_params"]
        assert body["kv_transfer_params"]["remote_block_ids"]
    body |= {"max_tokens": count, "stream": True, "return_token_ids": True}
    tokens: list[int] = []
    async with client.stream("POST", f"{to.url}/v1/completions", json=body) as reply:
        async for line in reply.raise_for_status().aiter_lines():
            if line.startswith("data: {"):
                tokens += (
                    token for choice in json.loads(line[6:])["choices"] for token in choice["token_ids"]
                )
                first = first or (time.perf_counter() - began if tokens else 0.0)
    assert len(tokens) == count
    return first, tokens


async def measure(
    to: Deployment, vocabulary: int, requests: int, length: int, count: int, rounds: int
) -> Result:
    chosen = random.Random(0)

    def prompt() -> list[int]:
        return chosen.choices(range(3, vocabulary), k=length)

    alone, loaded, rates, answers = [], [], [], []
    async with httpx.AsyncClient(timeout=600, trust_env=False) as client:
        await asyncio.gather(*(ask(client, to, prompt(), 4) for _ in range(2)))
        for _ in range(rounds):
            alone += [(await ask(client, to, prompt(), 1))[0] for _ in range(3)]
            began = time.perf_counter()
            replies = await asyncio.gather(*(ask(client, to, prompt(), count) for _ in range(requests)))
            rates.append(requests * count / (time.perf_counter() - began))
            loaded += [first for first, _ in replies]
            answers += [tokens for _, tokens in replies]
    return Result(statistics.median(alone), statistics.median(loaded), statistics.median(rates), answers)


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    requests: int = 16,
    prompt_tokens: int = 256,
    answer_tokens: int = 32,
    rounds: int = 2,
) -> None:
    checkpoint, results = locate(model, weights=True), []
    for deployment in (nixl_connector, baton):
        with deployment(str(checkpoint.path)) as to:
            load = measure(to, checkpoint.vocab_size, requests, prompt_tokens, answer_tokens, rounds)
            results.append(asyncio.run(load))
    theirs, ours = results
    print(f"{model}: {prompt_tokens} tokens in, {answer_tokens} out, {requests} at once, {rounds} rounds")
    print(f"{'':32}{'Baton':>10}{'NixlConnector':>15}{'ratio':>8}")
    for name, a, b in (
        ("first token, alone (ms)", ours.alone * 1e3, theirs.alone * 1e3),
        ("first token, under load (ms)", ours.loaded * 1e3, theirs.loaded * 1e3),
        ("answer tokens a second", ours.tokens_per_second, theirs.tokens_per_second),
    ):
        print(f"{name:32}{a:10.1f}{b:15.1f}{a / b:8.2f}")
    same = sum(a == b for a, b in zip(ours.answers, theirs.answers, strict=True))
    print(f"equal answers: {same} of {len(ours.answers)}")


if __name__ == "__main__":
    typer.run(main)
