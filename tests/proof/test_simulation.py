"""Seeded schedules of whole clusters, and evidence that each of the simulation's checks can fail."""

import asyncio
import os
import subprocess
import sys
from dataclasses import replace
from functools import partialmethod
from pathlib import Path

import pytest

from orchestrator.routing.dispatcher import Dispatcher
from orchestrator.routing.queue import Round
from orchestrator.routing.request import RoutedRequest
from tests.proof import guards
from tests.proof.guards import without
from tests.proof.simulation.chance import DELAY, RATES
from tests.proof.simulation.cluster import CROWDED_SEEDS, Cluster, simulate
from tests.proof.simulation.engine import Engine, Guesser
from tests.proof.simulation.workers import SILENCE_SECONDS
from tests.proof.violation import Invariant, Violation
from transfer.handoff.handoffs import Handoffs
from transfer.handoff.service import HandoffService
from transfer.handoff.sink_driver import SinkDriver
from transfer.handoff.source_driver import SourceDriver
from transfer.pages.pool import PagePool
from workers.engines.base.engine import BaseEngine
from workers.engines.torch import drafting
from workers.engines.torch.integrity import Integrity
from workers.engines.torch.scheduler import Scheduler
from workers.server.fetching import Fetcher
from workers.server.probing import prober, runner

SEEDS = range(3000)
UNDAMAGED = RATES.keys() - {"damage", "damage at rest", "damage in use"}


def test_thousands_of_schedules_keep_every_invariant():
    seen = simulate(SEEDS)
    handoffs = (
        "committed",
        "after a prefix hit",
        "cancelled",
        "damaged",
        "failed",
        "lapsed",
        "mismatch",
        "read_failed",
        "unreachable",
        "silent",
    )
    expected = {*RATES, *(f"handoff {outcome}" for outcome in handoffs)}
    expected |= {"answered", "clear error", "quarantine", "resumed in mid-answer", "damage at rest found"}
    expected |= {"fetch committed", "move committed", "schedule over nixl", "schedule over grpc"}
    expected |= {"refused for quarantine", "discarded for damage"}
    expected |= {"wrong worker taken out", "waited for room", "refused at a full queue"}
    assert {outcome for outcome in expected if seen[outcome] < 10} == set()


@pytest.mark.parametrize("late", [0, 0.7], ids=["as it comes", "fetches start late"])
def test_without_faults_every_request_is_answered(monkeypatch, late):
    fetch, deadline, cut_after = Fetcher.fetch, SILENCE_SECONDS / 2, []

    async def timed_fetch(*arguments):
        loop = asyncio.get_running_loop()
        began = loop.time()
        if late:
            await asyncio.sleep(late * deadline)
        try:
            return await fetch(*arguments)
        except asyncio.CancelledError:
            cut_after.append(loop.time() - began)
            raise

    monkeypatch.setattr(Fetcher, "fetch", timed_fetch)
    seen = simulate(range(200), kinds=())
    # Only a fetch is ever cancelled, and only at its deadline.
    assert cut_after == pytest.approx([deadline] * seen.pop("handoff cancelled", 0), abs=DELAY)
    assert cut_after or not late
    assert seen.pop("quarantine", 0) <= len(cut_after)
    handoffs = {"handoff committed", "handoff after a prefix hit", "fetch committed"}
    # Two workers that each hold pages for a handoff from the other say busy, rather than wait for ever.
    assert set(seen) - {"handoff busy"} == {
        "answered",
        *handoffs,
        "waited for room",
        "refused at a full queue",
        "schedule over nixl",
        "schedule over grpc",
    }


@pytest.mark.parametrize(
    ("seeds", "rare"),
    [
        (range(40), []),
        pytest.param(SEEDS, ["move committed", "discarded for damage"], marks=pytest.mark.full),
    ],
    ids=["few", "thousands"],
)
def test_drafts_keep_every_invariant(monkeypatch, seeds, rare):
    monkeypatch.setattr(Engine, "speculate", 3)
    monkeypatch.setattr(drafting, "PromptLookup", Guesser)
    seen = simulate(seeds)
    assert [outcome for outcome in ("draft accepted", "draft rejected", *rare) if not seen[outcome]] == []


def test_a_queue_that_ignores_priority_and_tenants_is_found(monkeypatch):
    monkeypatch.setattr(Round, "order", lambda self, queued: queued)
    with pytest.raises(Violation, match="passes"):
        simulate(range(1, 1000, CROWDED_SEEDS), kinds=())


def test_a_seed_replays_in_another_process():
    traces = {seed: [] for seed in range(100)}
    for seed, trace in traces.items():
        simulate([seed], trace=trace)
    seed = max(traces, key=lambda seed: len(traces[seed]))
    replayed = subprocess.run(
        [sys.executable, "-m", "tests.proof.soak", "--replay", str(seed)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert replayed.stdout.splitlines()[:-1] == traces[seed]


def first_violation(machines=None, kinds=RATES):
    with pytest.raises(Violation) as first:
        simulate(SEEDS, machines, kinds)
    with pytest.raises(Violation) as again:
        simulate([first.value.seed], machines, kinds)
    assert again.value.invariant is first.value.invariant
    return first.value.invariant


@pytest.mark.parametrize(
    ("machines", "kinds", "invariant"),
    [
        pytest.param(without(source=guards.OffersAtOnce), UNDAMAGED, Invariant.BYTES, id="seal"),
        pytest.param(without(sink=guards.ReadyWithKv), ["slow"], Invariant.BYTES, id="manifest"),
        pytest.param(
            without(sink=guards.NoQuarantine),
            ["cancel", "early timer", "slow"],
            Invariant.OWNER,
            id="quarantine",
        ),
        pytest.param(without(), RATES, Invariant.BYTES, id="digests"),
    ],
)
def test_a_missing_guard_is_found(machines, kinds, invariant):
    assert first_violation(machines, kinds) is invariant


def test_a_source_that_keeps_its_pins_after_a_cancel_is_found():
    """Requests may wait for the lost pages, and then that shows first."""
    found = first_violation(without(source=guards.KeepsPinsAfterCancel), ["cancel"])
    assert found in (Invariant.PAGES, Invariant.PROGRESS)


def test_a_source_driver_that_seals_before_its_fence_is_found(monkeypatch):
    seal = SourceDriver._seal
    monkeypatch.setattr(SourceDriver, "_seal", lambda self, command, fences: seal(self, command, []))
    assert first_violation() is Invariant.BYTES


def test_an_engine_that_trusts_its_cache_is_found(monkeypatch):
    monkeypatch.setattr(Integrity, "taken", lambda *_: None)
    assert first_violation(kinds=["damage at rest"]) is Invariant.BYTES


def test_an_engine_that_goes_on_from_tokens_that_it_computed_from_damage_is_found(monkeypatch):
    monkeypatch.setattr(BaseEngine, "_doubt", lambda *_: None)
    assert first_violation(kinds=["damage in use"]) is Invariant.TOKENS


def test_a_sink_driver_that_ignores_a_cancel_is_found(monkeypatch):
    monkeypatch.setattr(SinkDriver, "pull", partialmethod(_shielded, SinkDriver.pull))
    assert first_violation(kinds=["cancel"]) in (Invariant.PAGES, Invariant.PROGRESS)


def _shielded(self, method, *arguments):
    return asyncio.shield(method(self, *arguments))


def test_a_service_whose_leases_never_expire_is_found(monkeypatch):
    listen = HandoffService._listen

    def listen_for_ever(self, *arguments):
        self._settings = replace(self._settings, lease_seconds=1e9)
        return listen(self, *arguments)

    monkeypatch.setattr(HandoffService, "_listen", listen_for_ever)
    assert first_violation(kinds=["loss"]) is Invariant.PAGES


def test_a_quarantine_without_a_deadline_is_found(monkeypatch):
    monkeypatch.setattr(SinkDriver, "stuck", lambda *_: {})
    assert first_violation(kinds=["endless read"]) is Invariant.PAGES


def test_a_queue_that_waits_for_quarantined_pages_is_found(monkeypatch):
    """The worker is not replaced here, and its pages are not missed, so only the queue is on trial."""
    monkeypatch.setattr(SinkDriver, "stuck", lambda *_: {})
    monkeypatch.setattr(Cluster, "_missing_pages", lambda self: None)
    assert simulate(range(300), kinds=["endless read"])["refused for quarantine"]
    monkeypatch.setattr(Scheduler, "fits", lambda *_: True)
    assert first_violation(kinds=["endless read"]) is Invariant.PROGRESS


def test_a_source_that_keeps_its_leases_after_its_engine_has_crashed_is_found(monkeypatch):
    monkeypatch.setattr(Handoffs, "abort_leases", lambda *_: None)
    assert first_violation(kinds=["engine crash"]) is Invariant.PAGES


def test_a_pool_that_counts_a_page_twice_is_found(monkeypatch):
    monkeypatch.setattr(PagePool, "quarantine", lambda self, pages: self._quarantined.update(pages))
    assert first_violation(kinds=RATES.keys() - {"endless read"}) is Invariant.COUNTS


def test_a_prober_that_sees_no_difference_is_found(monkeypatch):
    monkeypatch.setattr(prober, "distance", lambda *_: 0)
    assert first_violation(kinds=["wrong computation"]) is Invariant.PROBES


def test_a_prober_that_takes_a_failed_step_for_a_wrong_one_is_found(monkeypatch):
    monkeypatch.setattr(runner, "is_broken", lambda answer: True)
    assert first_violation(kinds=["step error"]) is Invariant.PROBES


def test_a_router_that_repeats_tokens_is_found(monkeypatch):
    monkeypatch.setattr(RoutedRequest, "remainder", lambda self: replace(self.request, id=self.attempt_id))
    assert first_violation() is Invariant.TOKENS


def test_a_router_that_forgets_a_dead_workers_requests_is_found(monkeypatch):
    monkeypatch.setattr(Dispatcher, "_on_down", lambda *_: None)
    assert first_violation() is Invariant.PROGRESS
