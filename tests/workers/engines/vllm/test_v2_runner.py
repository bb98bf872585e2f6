"""What only vLLM's V2 model runner shows. `make test-vllm-v2` runs these, and the other workers' tests."""

import asyncio
import os
from dataclasses import replace
from unittest import mock

import pytest
import pytest_asyncio

from tests.support.engines import random_tokens, request
from tests.support.vllm_workers import V2_RUNNER, Remote, stop_here, worker_config, write_hybrid
from workers.api.request import Finish, Sampling
from workers.server.worker import start_worker

pytestmark = [
    pytest.mark.skipif(not V2_RUNNER.keys() <= os.environ.keys(), reason="run `make test-vllm-v2`"),
    pytest.mark.asyncio(loop_scope="module"),
]

BLOCKS = 40


@pytest.fixture(scope="module")
def kernels():
    """The names of those launched so far. A GPU compiles each at its first launch."""
    from triton.runtime.interpreter import InterpretedFunction

    launch, names = InterpretedFunction.run, set()

    def run(kernel, *arguments, **keywords):
        names.add(kernel.__name__)
        return launch(kernel, *arguments, **keywords)

    with mock.patch.object(InterpretedFunction, "run", run):
        yield names


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def remote(tmp_path_factory, kernels):
    options = {"num_gpu_blocks_override": BLOCKS + 1, "max_model_len": 512}
    model = write_hybrid(tmp_path_factory.mktemp("hybrid"))
    worker = await start_worker(worker_config("decode", model, options, transport="grpc"))
    assert worker._engine._depth == 2, "a step is scheduled while the last one runs"
    remote = Remote(worker.address)
    yield remote
    await remote.client.close()
    await stop_here(worker, worker._engine)


async def test_no_kernel_is_first_used_after_the_warm_up(remote, kernels):
    status, warm = await remote.client.status(), set(kernels)
    assert (status.pages.free, await remote.metric("baton_generated_tokens_total")) == (BLOCKS, 0)
    samplings = [
        Sampling(0.6, top_p=0.95, unseeded=True),
        Sampling(1.3, top_k=5, presence_penalty=1, logprobs=20),
        Sampling(0, repetition_penalty=1.5, logit_bias={9: 3}),
        Sampling(min_p=0.2),
    ]
    asked = [request(random_tokens(150, seed), 4, each) for seed, each in enumerate(samplings)]
    await asyncio.gather(*map(remote.ask, [*asked, request([5], 4, grammar='start: "abc"')]))
    assert kernels == warm


async def test_preemption_changes_no_draw_penalty_or_grammar(remote):
    sampling = Sampling(1.1, frequency_penalty=0.5, repetition_penalty=1.2, seed=3, logprobs=0)
    # Each grows from two blocks to four.
    asked = [
        request(random_tokens(29, seed), 8, sampling, grammar=[None, "start: /[a-z]{20}/"][seed % 2])
        for seed in range(12)
    ]
    roomy = [await asyncio.gather(*map(remote.ask, half)) for half in (asked[:6], asked[6:])]
    assert not await remote.metric("baton_preemptions_total")
    crowded = await asyncio.gather(*(remote.ask(replace(one, salt=b"crowded")) for one in asked))
    assert await remote.metric("baton_preemptions_total")
    for answer, expected in zip(crowded, roomy[0] + roomy[1], strict=True):
        assert answer.tokens == expected.tokens
        assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert await remote.idle() == BLOCKS


async def test_a_step_that_was_scheduled_ahead_adds_nothing_to_an_ended_answer(remote):
    prompt = random_tokens(30)
    whole = await remote.ask(request(prompt, 6))
    stopped, complete, full = await asyncio.gather(
        remote.ask(request(prompt, 6, stop_tokens=[whole.tokens[2]])),
        remote.ask(request(prompt, 6, grammar='start: "ab"')),
        remote.ask(request(random_tokens(510), 6)),
    )
    assert (stopped.tokens, stopped.finish) == (whole.tokens[:3], Finish.STOP)
    assert (len(complete.tokens), complete.finish) == (2, Finish.STOP)
    assert (len(full.tokens), full.finish) == (2, Finish.LENGTH)
    assert await remote.idle() == BLOCKS


async def test_settings_at_their_limits_end_no_worker(remote):
    samplings = [
        Sampling(1e-9, logprobs=0),
        Sampling(2, top_k=2**40, top_p=1e-9, seed=2**64 - 1, logprobs=10**6),
        Sampling(min_p=1, repetition_penalty=1e-9),
        Sampling(logit_bias=dict.fromkeys(range(272), -100)),
    ]
    answers = await asyncio.gather(*(remote.ask(request([5, 6], 2, each)) for each in samplings))
    assert all(0 <= token < 272 for answer in answers for token in answer.tokens)
    assert len(answers[1].outputs[0].top_logprobs) == 272
