"""Whose grammar a worker compiles, when, and how often."""

import asyncio
import gc
import threading
import time

import pytest

from tests.support.engines import request, running
from tests.support.tiny_llama import write_tiny_llama
from workers.api.request import Finish
from workers.checkpoint.files import locate
from workers.engines.base import matchers as deadlines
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


async def test_the_time_in_the_queue_does_not_count_against_a_grammar(checkpoint, monkeypatch):
    real = Matcher.compile
    asked = [request([5], 1, grammar=f'start: "{n}"') for n in range(30 * THREADS_PER_TENANT)]
    async with running(checkpoint.path) as driver:
        await driver.generate(asked.pop())
        monkeypatch.setattr(deadlines, "GRAMMAR_SECONDS", 2)
        monkeypatch.setattr(Matcher, "compile", lambda *arguments: (time.sleep(0.1), real(*arguments))[1])
        assert Finish.ERROR not in [answer.finish for answer in await driver.generate_all(asked)]


async def test_grammars_that_never_compile_fail_their_requests_and_those_behind(
    checkpoint, compiler, monkeypatch
):
    monkeypatch.setattr(deadlines, "GRAMMAR_SECONDS", 0.05)
    asked = [request([5], grammar=f'start: "slow {n}"') for n in range(THREADS_PER_TENANT + 1)]
    async with running(checkpoint.path) as driver, asyncio.timeout(20):
        assert {answer.finish for answer in await driver.generate_all(asked)} == {Finish.ERROR}
        driver.assert_idle()


async def test_a_compilation_that_fails_after_a_request_has_left_logs_nothing(checkpoint, compiler, caplog):
    matchers = Matchers(checkpoint)
    leaves, stays = (start(matchers, 'slow" (') for _ in range(2))
    await asyncio.sleep(0)
    leaves.cancel()
    await asyncio.wait([leaves])
    compiler.go.set()
    await asyncio.wait([stays])
    assert stays.exception()
    del leaves, stays
    gc.collect()
    assert "never retrieved" not in caplog.text
