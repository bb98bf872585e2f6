"""The engine's contract with its worker: failures, cancels, jobs and reservations."""

import asyncio
import json
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import random_tokens, request, running
from tests.support.paths import ROOT
from tests.support.tiny_llama import EOS, write_tiny_llama
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import PrefillJob
from workers.api.config import EngineConfig
from workers.api.request import Finish, Sampling
from workers.checkpoint.files import CheckpointError
from workers.engines.torch.engine import TorchEngine


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


def edit_config(path, **changes):
    file = path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (request([]), "empty"),
        (request([5, 272]), "token id 272"),
        (request([-1]), "token id -1"),
        (request([5], sampling=Sampling(logit_bias={999: 1.0})), "token id 999"),
        (request([5] * 64), "at most 64"),
        (request([5], 1, generated=[6]), "max_tokens"),
        (request([5], grammar="start: ("), "grammar is not valid"),
        (request([5], grammar='start: "abc"', generated=[200]), "does not follow"),
    ],
)
async def test_an_invalid_request_ends_alone(model, bad, cause):
    async with running(model, cache_tokens=64) as driver:
        refused, served = await driver.generate_all([bad, request([5, 6])])
        assert (refused.tokens, refused.finish, served.finish) == ([None], Finish.INVALID, Finish.LENGTH)
        assert cause in refused.outputs[0].error
        driver.assert_idle()


async def test_nan_ends_only_the_request_that_has_it(tmp_path):
    model = edit_weights(
        write_tiny_llama(tmp_path), lambda t: t["model.embed_tokens.weight"][270].fill_(torch.nan)
    )
    healthy = request(random_tokens(3))
    async with running(model) as driver:
        poisoned = [request([270] * 40), request([270], sampling=Sampling(top_p=0.5, logprobs=2))]
        *failed, served = await driver.generate_all([*poisoned, healthy])
        assert [answer.finish for answer in failed] == [Finish.ERROR] * 2
        assert served.bits == (await driver.generate(healthy)).bits


async def test_stop_tokens_and_the_context_end_an_answer(model):
    async with running(model, cache_tokens=32) as driver:
        long = await driver.generate(request(random_tokens(20), 1000))
        assert (len(long.tokens), long.finish) == (12, Finish.LENGTH)
        stopped = await driver.generate(request(random_tokens(20), 1000, stop_tokens=long.tokens[:1]))
        assert (stopped.tokens, stopped.finish) == (long.tokens[:1], Finish.STOP)


async def test_a_grammar_holds_the_answer_also_when_resumed(model):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    asked = request([5], 50, Sampling(seed=1), grammar='start: "n=" /[0-9]{6}/ "."', stop_tokens=[EOS])
    async with running(model) as driver:
        answer = await driver.generate(asked)
        text = tokenizer.decode(answer.tokens)
        assert (text[:2], text[2:8].isdigit(), text[8:], answer.finish) == ("n=", True, ".", Finish.STOP)
        assert answer.outputs[0].overruled
        resumed = await driver.generate(replace(asked, generated=answer.tokens[:4]))
        assert resumed.tokens == answer.tokens[4:]
        agreeing = replace(asked, sampling=Sampling(logit_bias={answer.tokens[0]: 100}))
        assert not (await driver.generate(agreeing)).outputs[0].overruled


async def test_nothing_follows_a_move_not_even_the_failure_of_a_grammar(model):
    async with running(model) as driver:
        engine, go = driver.engine, asyncio.Event()

        async def fail_late(request):
            await go.wait()
            raise ValueError("the grammar is not valid")

        engine._matcher = fail_late
        engine.add(moved := request([5], grammar="start: ("))
        engine.set_aside(moved.id)
        assert (await driver.queues[moved.id].get()).finish is Finish.MOVED
        go.set()
        await driver.generate(request([5]))
        assert driver.queues[moved.id].empty()
        engine.cancel(moved.id)
        driver.assert_idle()


async def test_a_cancel_during_a_step_frees_the_pages_after_it(model):
    async with running(model) as driver:
        engine, began, go = driver.engine, threading.Event(), threading.Event()
        step = engine.runner.step
        engine.runner.step = lambda work: (began.set(), go.wait(), step(work))[-1]
        engine.add(cancelled := request(random_tokens(20)))
        await asyncio.to_thread(began.wait)
        engine.cancel(cancelled.id)
        during = engine.stats()
        # A handoff does not wait for the step.
        engine.release(await engine.reserve(request(random_tokens(30))))
        go.set()
        assert (during.running, during.pages.live) == (0, 2) and during.step_seconds > 0
        await driver.generate(request([5]))
        assert driver.queues[cancelled.id].empty()
        driver.assert_idle()


async def test_the_work_of_each_step_is_counted(model):
    async with running(model, chunk_tokens=16) as driver:
        await driver.generate(request(random_tokens(20), 2))
        work = driver.engine.stats().work
        assert work.counts == (3, 16 + 4 + 1, 16 + 20 + 21, 16 * 16 + 4 * 20 + 21)
        assert work.seconds > 0


async def test_a_failed_step_caches_nothing_and_the_engine_goes_on(model):
    async with running(model) as driver:
        runner, asked = driver.engine.runner, request(random_tokens(40))
        runner.step = lambda work: 1 / 0
        assert (await driver.generate(asked)).finish is Finish.ERROR
        del runner.step
        answer = await driver.generate(asked)
        assert (answer.finish, answer.cached_tokens) == (Finish.LENGTH, 0)


async def test_a_job_reports_each_chunk_and_can_be_cancelled_from_its_callback(model):
    async with running(model, chunk_tokens=16) as driver:
        lengths = []

        def on_progress(progress):
            lengths.append(progress.length)
            if progress.length == 32:
                driver.engine.cancel("job")

        driver.engine.prefill(PrefillJob("job", Prefix(random_tokens(70)), -1, on_progress, pytest.fail))
        await driver.generate(request([5]))
        assert lengths == [16, 32]
        driver.assert_idle()


async def test_a_partial_page_is_zero_past_its_length_and_a_cached_job_computes_nothing(model):
    async with running(model) as driver:
        store, tokens = driver.engine.store, random_tokens(33)
        store.segments["kv"][0].fill_(255)
        tables, _ = await driver.prefill(Prefix(tokens))
        page = store.segments["kv"][0][tables["kv"][2]].view(torch.float32)
        assert page.count_nonzero() == len(page) // 16
        assert await driver.prefill(Prefix(tokens[:32])) == ({"kv": {i: tables["kv"][i] for i in (0, 1)}}, 32)
        assert driver.engine.stats().prompt_tokens == 33


async def test_a_job_waits_for_pins_but_not_for_reservations(model):
    async with running(model, cache_tokens=64) as driver:
        with pytest.raises(RuntimeError, match="at most 64"):
            await driver.prefill(Prefix(random_tokens(100)))
        reservation = await driver.engine.reserve(request(random_tokens(40)))
        with pytest.raises(RuntimeError, match=r"^Busy"):
            await driver.prefill(Prefix(random_tokens(50)))
        driver.engine.release(reservation)

        tables, _ = await driver.prefill(Prefix(random_tokens(50)))
        waiting = asyncio.create_task(driver.prefill(Prefix(random_tokens(51))))
        assert not (await asyncio.wait([waiting], timeout=0.05))[0]
        driver.unpin(tables)
        driver.unpin((await waiting)[0])
        driver.assert_idle()


@pytest.mark.parametrize("granted_meanwhile", [False, True])
async def test_a_cancelled_wait_takes_nothing(model, granted_meanwhile):
    async with running(model, cache_tokens=64) as driver:
        engine, asked = driver.engine, request(random_tokens(50))
        first = await engine.reserve(asked)
        waiting = asyncio.create_task(engine.reserve(asked))
        await asyncio.sleep(0)
        engine.quarantine(first)
        assert engine.stats().pages.quarantined == 4
        waiting.cancel()
        if not granted_meanwhile:
            await asyncio.wait([waiting])
        engine.release(first)
        await asyncio.wait([waiting])
        driver.assert_idle()
        assert engine.uncached(asked) == 49


def test_the_size_of_pages_does_not_change_the_answers_identity_but_a_dtype_does(tmp_path):
    def identity(**settings):
        config = EngineConfig(str(write_tiny_llama(tmp_path)), cache_tokens=16, device="cpu", **settings)
        return TorchEngine(config).answer_identity

    plain = identity(page_tokens=4, dtype="float32")
    assert identity(page_tokens=8, dtype="float32") == plain != identity(page_tokens=4, dtype="bfloat16")


def test_identity_follows_every_weight_and_setting_but_not_the_sharding(tmp_path):
    def identity(folder, **settings):
        return TorchEngine(EngineConfig(str(folder), cache_tokens=16, device="cpu", **settings)).identity

    def differences(folder, **settings):
        return {key for key, _ in identity(folder, **settings).items() ^ plain.items()}

    plain = identity(write_tiny_llama(tmp_path / "a"))
    assert differences(tmp_path / "a", deterministic=False) == {"deterministic"}
    assert differences(tmp_path / "a", dtype="bfloat16", deterministic=True) == {"dtype"}
    assert differences(write_tiny_llama(tmp_path / "b", shards=2)) == set()
    assert differences(write_tiny_llama(tmp_path / "c", rope_theta=5.0)) == {"config"}
    assert differences(edit_weights(tmp_path / "a", lambda t: t["lm_head.weight"][99, 9].add_(1))) == {
        "weights"
    }


@pytest.mark.parametrize(
    ("damage", "settings", "cause"),
    [
        (
            lambda path: edit_weights(path, lambda t: t.pop("model.norm.weight")),
            {},
            "lacks 'model.norm.weight'",
        ),
        (
            lambda path: edit_weights(path, lambda t: t.update({"model.norm.weight": torch.ones(3)})),
            {},
            "fails to",
        ),
        (lambda path: edit_config(path, num_key_value_heads=4), {}, "fails to run.*check its config.json"),
        (lambda path: edit_config(path, num_attention_heads=3), {}, "fails to run.*check its config.json"),
        (lambda path: (path / "model.safetensors").write_bytes(b"cut short"), {}, "cannot read"),
        (lambda path: None, {"max_length": 5000}, "past the model's 4096"),
        (lambda path: None, {"cache_tokens": 2**40}, "lower cache_tokens"),
    ],
)
def test_what_cannot_load_gets_one_line(tmp_path, damage, settings, cause):
    damage(write_tiny_llama(tmp_path))
    with pytest.raises(CheckpointError, match=cause) as raised:
        TorchEngine(EngineConfig(str(tmp_path), **settings))
    assert "\n" not in str(raised.value)


def test_the_engine_imports_no_serving_library():
    heavy = "ray", "nixl", "pydantic", "google.protobuf", "grpc", "transformers", "llguidance", "tokenizers"
    code = (
        f"import sys, workers.engines.torch.engine; sys.exit([m for m in {heavy} if m in sys.modules] or 0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
