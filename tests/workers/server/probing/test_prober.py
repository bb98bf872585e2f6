"""What a worker concludes from its probes, with scripted answers."""

import itertools
import math
from contextlib import asynccontextmanager

import pytest
from prometheus_client import CollectorRegistry

from tests.support.waiting import until
from workers.api.config import EngineConfig
from workers.api.request import Output
from workers.api.status import Introduction, PeerAnswers
from workers.server.probing.prober import REPEATS, Prober
from workers.server.probing.rounding import Rounding, rounding_of


class Script:
    """A runner whose answers are shifted by the next of `shifts`. None is no answer."""

    def __init__(self, shift, needs_handoff):
        self.needs_handoff = needs_handoff
        self.shifts, self.handoff_shift = itertools.repeat(shift), 0.0

    async def answer(self, probe, source=None):
        shift = self.handoff_shift if source else next(self.shifts)
        return None if shift is None else [Output(probe.id, 42, logprob=-9 + shift)]


@asynccontextmanager
async def probing(rounding, shift=0.0, needs_handoff=False):
    script, registry = Script(shift, needs_handoff), CollectorRegistry()
    prober = Prober("decode-0", script, 512, rounding, 0.001, registry)
    await prober.start()

    def count(check, outcome):
        return registry.get_sample_value("baton_probes_total", {"check": check, "outcome": outcome})

    try:
        yield prober, script, count
    finally:
        await prober.stop()


@pytest.mark.parametrize(
    ("rounding", "shift"), [(Rounding.NONE, 0.02), (Rounding.SMALL, 0.02), (Rounding.UNKNOWN, math.nan)]
)
async def test_a_lasting_difference_takes_it_out(rounding, shift):
    async with probing(rounding) as (prober, script, _):
        script.shifts = itertools.repeat(shift)
        assert "computes wrongly" in await until(lambda: prober.health_problem, seconds=5)


@pytest.mark.parametrize(
    ("rounding", "first", "shifts", "outcome"),
    [
        pytest.param(Rounding.NONE, 0, [0.005], "same", id="within the tolerance"),
        pytest.param(Rounding.NONE, 0, [5] * (REPEATS - 1) + [0], "different", id="passing"),
        pytest.param(Rounding.SMALL, 0, [5] * REPEATS + [0], "different", id="a near-tie in one prompt"),
        pytest.param(Rounding.UNKNOWN, 0, [5], "different", id="rounding not measured"),
        pytest.param(Rounding.NONE, 0, [None], "unanswered", id="too busy"),
        pytest.param(Rounding.NONE, None, [None], "unanswered", id="never answered"),
        pytest.param(Rounding.NONE, math.nan, [math.nan], "broken", id="the model has no answer"),
    ],
)
async def test_what_may_be_a_false_alarm_is_only_counted(rounding, first, shifts, outcome):
    async with probing(rounding, first) as (prober, script, count):
        script.shifts = itertools.cycle(shifts)
        await until(lambda: prober.health_problem or count("own", outcome) > 30)
        assert prober.health_problem is None


async def test_a_difference_through_a_handoff_blames_neither_end():
    async with probing(Rounding.NONE) as (prober, script, count):
        script.handoff_shift = 5
        prober.meet(Introduction([], ["a source"], 1))
        await until(lambda: count("handoff", "different") > 2 * REPEATS)
        assert prober.health_problem is None


async def test_one_that_needs_a_handoff_is_compared_with_a_prefill_workers_answers():
    async with (
        probing(Rounding.NONE) as (source, _, _),
        probing(Rounding.NONE, needs_handoff=True) as (prober, script, count),
    ):
        prober.meet(Introduction([PeerAnswers("prefill-1", source.first_answers)], ["a source"], 1))
        await until(lambda: count("handoff", "same"))
        script.handoff_shift = 5
        await until(lambda: count("handoff", "different") > 2 * REPEATS)
        assert (prober.health_problem, prober.first_answers, count("own", "same")) == (None, (), 0)


@pytest.mark.parametrize(
    ("rounding", "shift", "leaves"),
    [(Rounding.NONE, 5, True), (Rounding.UNKNOWN, 5, False), (Rounding.UNKNOWN, math.nan, True)],
)
async def test_one_that_is_wrong_from_its_start_is_outvoted(rounding, shift, leaves):
    async with probing(rounding) as (sound, _, _), probing(rounding, shift) as (prober, _, count):
        peers = Introduction([PeerAnswers(id, sound.first_answers) for id in ("decode-1", "prefill-1")])
        for _ in range(REPEATS):
            assert prober.health_problem is None
            prober.meet(peers)
        assert (bool(prober.health_problem), count("peers", "different")) == (leaves, REPEATS)


@pytest.mark.parametrize(
    ("device", "identity", "expected"),
    [
        ("cpu", {"deterministic": "True"}, Rounding.NONE),
        ("cpu", {}, Rounding.SMALL),
        ("cpu", {"dtype": "bfloat16"}, Rounding.UNKNOWN),
        ("cpu", {"quantization": "fp8"}, Rounding.UNKNOWN),
        ("cpu", {"kv_cache_dtype": "fp8"}, Rounding.UNKNOWN),
        ("auto", {"deterministic": "True"}, Rounding.UNKNOWN),
    ],
)
def test_rounding_is_trusted_only_where_it_was_measured(monkeypatch, device, identity, expected):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    identity = {"dtype": "float32", "deterministic": "False"} | identity
    assert rounding_of(EngineConfig("", device=device), identity) is expected
