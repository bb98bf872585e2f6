"""Whose grammar a worker compiles, when, and how often."""

import asyncio
import threading

import pytest

from tests.support.engines import request
from tests.support.tiny_llama import write_tiny_llama
from workers.checkpoint.files import locate
from workers.engines.base.grammar import Matcher
from workers.engines.base.matchers import THREADS_PER_TENANT, Matchers


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return locate(str(write_tiny_llama(tmp_path_factory.mktemp("llama"))), weights=False)


@pytest.fixture
def compiler(monkeypatch):
    """Records the grammars that it is given, and holds those with "slow" in them until `go` is set."""
    real = Matcher.compile

    def compile(tokenizer, grammar):
        compile.seen.append(grammar)
        if "slow" in grammar:
            compile.go.wait()
        return real(tokenizer, grammar)

    compile.seen, compile.go = [], threading.Event()
    monkeypatch.setattr(Matcher, "compile", compile)
    yield compile
    compile.go.set()


def start(matchers, text, tenant=""):
    return asyncio.create_task(matchers.matcher(request([5], grammar=f'start: "{text}"', tenant=tenant)))


async def test_one_tenants_slow_grammars_hold_up_no_other_and_end_with_their_requests(checkpoint, compiler):
    matchers = Matchers(checkpoint)
    slow = [start(matchers, f"slow {n}", "a") for n in range(64)]
    await asyncio.wait_for(start(matchers, "quick", "b"), 30)
    for task in slow:
        task.cancel()
    await asyncio.wait(slow)
    compiler.go.set()
    await start(matchers, "last", "a")
    assert sum("slow" in grammar for grammar in compiler.seen) <= THREADS_PER_TENANT


async def test_a_tenants_requests_share_a_compilation_but_not_their_place_in_it(checkpoint, compiler):
    matchers = Matchers(checkpoint)
    leaves, *stay = [start(matchers, "slow", tenant) for tenant in "aaab"]
    await asyncio.sleep(0)
    leaves.cancel()
    compiler.go.set()
    first, second, _ = await asyncio.gather(*stay)
    assert len(compiler.seen) == 2
    at_start = first.forbidden()
    first.advance(int(at_start.argmin()))
    assert (second.forbidden() == at_start).all() and (first.forbidden() != at_start).any()
