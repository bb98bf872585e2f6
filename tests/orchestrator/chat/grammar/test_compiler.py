"""With real builder processes, and schemas that really are costly."""

import asyncio
import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import wait
from contextlib import suppress

import psutil
import pytest

from benchmarks.costly.schemas import disguised
from orchestrator.chat.conversation import ResponseFormat, ToolChoice
from orchestrator.chat.grammar import compiler as compiler_module
from orchestrator.chat.grammar.builder import CompilerUnavailable
from orchestrator.chat.grammar.compiler import CompilerLimits, GrammarCompiler
from orchestrator.chat.grammar.response import response_spec
from orchestrator.chat.tool_formats.answer_grammar import answer_spec
from orchestrator.chat.tool_formats.registry import DEFAULT_TOOL_FORMAT
from orchestrator.config.errors import InvalidRequest
from tests.support.costly_schemas import random_schema
from tests.support.grammars import request, shape
from tests.support.paths import ROOT

pytestmark = pytest.mark.timeout(120)
UNHURRIED = {"cpu_seconds": 100, "deadline_seconds": 100, "memory_bytes": 2 << 30}


def tools(choice=None, *, strict=True, **schemas):
    conversation = request(schemas, choice, strict=strict)
    return answer_spec(conversation, DEFAULT_TOOL_FORMAT, in_reasoning=True, marker_ids={})


def response(schema):
    return response_spec(ResponseFormat(schema))


def ordinary(name="path"):
    return tools(read=shape(**{name: {"type": "string"}}))


def until(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Watched(GrammarCompiler):
    def __init__(self, **limits):
        super().__init__(CompilerLimits(**limits))
        self._others = set(psutil.Process().children())

    def builders(self):
        return list(set(psutil.Process().children()) - self._others)

    def forks(self):
        return [fork for builder in self.builders() for fork in builder.children()]


@pytest.fixture
def start():
    started = []
    yield lambda **limits: (started.append(Watched(**limits)), started[-1])[1]
    for compiler in started:
        compiler.close()
        assert compiler.builders() == []


def test_a_grammar_is_built_once_for_each_tenant(start):
    compiler = start()
    at_once = [compiler.submit(ordinary(), "key-1") for _ in range(3)]
    grammar = at_once[0].result()
    assert grammar == ordinary().build(lambda subject: None)
    assert all(future.result() is grammar for future in at_once)
    assert compiler.submit(ordinary(), "key-1").result(0) is grammar
    assert compiler.submit(ordinary(), "key-2").result() is not grammar


@pytest.mark.parametrize(
    ("limits", "cause"), [({"cpu_seconds": 0.3}, "over 0.3 s"), ({"memory_bytes": 64 << 20}, "over 64 MiB")]
)
def test_a_build_past_a_limit_is_refused_by_tool_and_keyword(start, limits, cause):
    compiler = start(**limits)
    for spec, subject, param in [
        (tools(before={}, costly=disguised(), after={}), "the tool 'costly'", "tools"),
        (response(disguised()), "response_format", "response_format"),
    ]:
        with pytest.raises(InvalidRequest, match=f"{subject}: .*{cause}.*`pattern` and `allOf`") as refusal:
            compiler.submit(spec, "").result()
        assert refusal.value.param == param
    assert compiler.submit(ordinary(), "").result()


def test_huge_schemas_are_refused_unread(start):
    compiler = start()
    spec = response({"description": " " * compiler_module.MAX_SCHEMA_CHARACTERS})
    with pytest.raises(InvalidRequest, match="over 8 MiB"):
        compiler.submit(spec, "").result(0)


def test_ordinary_schemas_go_ahead_of_any_number_of_costly_ones(start):
    compiler = start(**UNHURRIED)
    costly = [compiler.submit(response(disguised(n)), "key-1") for n in range(40)]
    until(lambda: len(compiler.forks()) == 2)
    # The second looks costlier than those, but is another tenant's.
    large = response({"description": " " * 200_000})
    cheap = [compiler.submit(ordinary(), "key-1"), compiler.submit(large, "key-2")]
    costly += [compiler.submit(response(disguised(n)), "key-1") for n in range(40, 50)]
    assert all(future.result() for future in cheap)
    assert sum(build.needs_full_time for build in list(compiler._builds.values())) <= 3
    assert not any(future.done() for future in costly)


def test_the_quick_builder_yields_to_a_cheaper_schema_and_loses_no_build(start):
    compiler = start(**UNHURRIED, quick_cpu_seconds=100)
    costly = [compiler.submit(response(disguised(n)), "") for n in range(2)]
    until(lambda: len(compiler.forks()) == 2)
    forks = compiler.forks()
    assert compiler.submit(ordinary(), "").result(30)
    assert sum(map(ended, forks)) == 1
    until(lambda: len(compiler.forks()) == 2)
    assert not any(future.done() for future in costly)


def test_a_build_that_needs_more_than_the_short_time_is_done_later(start):
    compiler = start(**UNHURRIED, quick_cpu_seconds=0.001)
    costly = compiler.submit(response(disguised()), "")
    until(compiler.forks)
    large = compiler.submit(tools(**{f"t{n}": shape(p={"enum": [n]}) for n in range(30)}), "")
    until(lambda: any(build.needs_full_time for build in list(compiler._builds.values())))
    costly.cancel()
    assert "t29" in large.result()


async def test_a_build_is_killed_when_the_last_of_its_requests_is_cancelled(start):
    compiler = start(**UNHURRIED)
    first, second = (asyncio.wrap_future(compiler.submit(response(disguised()), "")) for _ in range(2))
    [fork] = until(compiler.forks)
    first.cancel()
    await asyncio.sleep(0.2)
    assert not ended(fork)
    spent = sum(fork.cpu_times()[:2])
    second.cancel()
    await asyncio.sleep(0)
    while not ended(fork):
        with suppress(psutil.NoSuchProcess):
            assert sum(fork.cpu_times()[:2]) < spent + 1
        await asyncio.sleep(0.01)
    assert await asyncio.wrap_future(compiler.submit(ordinary(), ""))


def test_every_wait_ends_at_the_deadline_even_if_the_builders_hang(start):
    compiler = start(deadline_seconds=2)
    compiler.start()
    until(lambda: len([b for b in compiler.builders() if "-I" in b.cmdline()]) == 2)
    for builder in compiler.builders():
        builder.suspend()
    futures = [compiler.submit(response({"description": " " * 1_000_000 * n}), "") for n in (1, 2, 3)]
    assert [type(future.exception(30)) for future in futures] == [CompilerUnavailable] * 3


@pytest.mark.parametrize("victim", ["fork", "builder"])
def test_a_killed_process_fails_only_its_own_build(start, victim):
    compiler = start(**UNHURRIED)
    future = compiler.submit(response(disguised()), "")
    [fork] = until(compiler.forks)
    (fork if victim == "fork" else fork.parent()).kill()
    assert isinstance(future.exception(), CompilerUnavailable)
    until(lambda: ended(fork))
    assert compiler.submit(ordinary(), "").result()


def test_no_process_outlives_a_killed_router():
    script = (
        "import sys; from orchestrator.chat.grammar.compiler import *;"
        "import json; from orchestrator.chat.grammar.response import ResponseFormat, response_spec;"
        "spec = response_spec(ResponseFormat(json.loads(sys.argv[1])));"
        "GrammarCompiler(CompilerLimits(2 << 30, 100)).submit(spec, '').result()"
    )
    with subprocess.Popen([sys.executable, "-c", script, json.dumps(disguised())], cwd=ROOT) as router:
        try:
            until(lambda: len(psutil.Process(router.pid).children(recursive=True)) == 3)
            processes = psutil.Process(router.pid).children(recursive=True)
        finally:
            router.kill()
    until(lambda: all(map(ended, processes)))


def test_a_builder_imports_nothing_from_the_working_folder(start, tmp_path, monkeypatch):
    (tmp_path / "llguidance.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if os.path.isabs(entry)])
    assert start().submit(ordinary(), "").result()


@pytest.mark.parametrize(
    "rounds", [60, pytest.param(600, marks=[pytest.mark.full, pytest.mark.timeout(600)])]
)
def test_any_schema_gives_a_grammar_or_a_refusal_within_the_memory_limit(start, rounds):
    limit = 56 << 20
    compiler, outcomes, peak = start(memory_bytes=limit, cpu_seconds=1.5), set(), 0
    for seed in range(rounds):
        schema = random_schema(random.Random(seed))
        specs = [tools(a=schema), tools(ToolChoice("required"), strict=False, a=schema), response(schema)]
        future = compiler.submit(specs[seed % 3], "")
        while not wait([future], 0.02).done:
            with suppress(psutil.NoSuchProcess):
                peak = max([peak, *(fork.memory_info().rss for fork in compiler.forks())])
        error = future.exception()
        assert error is None or isinstance(error, InvalidRequest), (seed, error)
        outcomes.add("built" if error is None else "limit" if "MiB to compile" in str(error) else "refused")
    assert outcomes == {"built", "refused", "limit"}
    assert 0 < peak <= limit
