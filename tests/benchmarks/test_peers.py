"""`make bench` compares with a peer's best setting, and says what it has left out."""

from pathlib import Path

import pytest

from benchmarks.peers.__main__ import Load, Run
from benchmarks.peers.deployments import Deployment
from benchmarks.peers.installed import require
from benchmarks.peers.report import FIRST_TOKEN, GAP, SPEED, ratios, tables
from benchmarks.peers.results import BATON, DYNAMO, LLAMA_CPP, NO_ROUTER, ONE_VLLM, Result, Results


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path / "bench.json", keep=False)


def served(system, setting, speeds, gap, load="a load"):
    return Result("chat", system, setting, load, [{SPEED: speed, GAP: gap} for speed in speeds])


def test_each_measure_has_the_peers_best_setting(results):
    results.save(served(BATON, "", [150, 900, 140], 20))
    results.save(served(ONE_VLLM, "long", [100], 800))
    results.save(served(ONE_VLLM, "short", [90, 90, 500], 80))
    assert [row[3:5] for row in ratios(results)] == [("One vLLM, long", "1.50"), ("One vLLM, short", "0.25")]


def test_the_fastest_setting_of_the_trials_goes_on_and_a_kept_trial_is_not_run_again(results, monkeypatch):
    run, speeds, tried = Run(results), {"f32": 90, "f16": 120, "bf16": 100}, []

    def serve(deployment, loads):
        tried.append(setting := deployment.setting)
        results.save(Result(loads[0].part, LLAMA_CPP, setting, rounds=[{SPEED: speeds[setting]}]))

    monkeypatch.setattr(run, "serve", serve)
    settings, trial = [Deployment(LLAMA_CPP, each, None) for each in speeds], Load("trial", "", None, 1)
    assert [run.fastest(settings, trial).setting for _ in range(2)] == ["f16", "f16"]
    assert tried == list(speeds)


def test_a_routers_latency_is_what_it_adds_to_the_workers(results):
    for system, milliseconds in {NO_ROUTER: 1, BATON: 4, DYNAMO: 3}.items():
        results.save(Result("routers", system, rounds=[{FIRST_TOKEN: milliseconds}]))
    assert [row[4] for row in ratios(results)] == ["1.50"]


def test_kept_results_are_compared_only_under_the_same_load(results, tmp_path):
    results.save(served(ONE_VLLM, "", [100], 80))
    later = Results(tmp_path / "bench.json", keep=True)
    later.save(served(BATON, "", [100], 20))
    later.save(served(BATON, "", [200], 20))
    assert [row[4] for row in ratios(later)] == ["2.00", "0.25"]
    later.save(served(BATON, "--prefill 2", [200], 20, load="another"))
    assert list(ratios(later)) == []


def test_a_missing_peer_is_left_out_but_a_broken_one_fails_the_run(results):
    def broken():
        yield {SPEED: 1, GAP: 1}
        raise RuntimeError("it ended")

    run = Run(results)
    results.save(served(BATON, "", [100], 20, load=""))
    run.add(Result("routers", DYNAMO), lambda: require(Path("/no/such/program")))
    assert not run.failed
    run.add(Result("chat", ONE_VLLM), broken)
    assert run.failed
    assert list(ratios(results)) == []
    assert "Dynamo: there is no /no/such/program. `make install-peers`" in tables(results)
    assert "One vLLM: FAILED: RuntimeError: it ended" in tables(results)
