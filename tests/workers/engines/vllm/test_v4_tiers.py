"""V4's real cache groups through the disk tier, under vLLM 0.35's scheduler. Each byte read is checked."""

import pytest

from tests.support.engines import random_tokens
from tests.support.tiered import disk, flush
from tests.support.v4_workers import ON_NEWEST, assert_answered, greedy, turn, v4_pair

pytestmark = [
    pytest.mark.skipif(not ON_NEWEST, reason="needs vLLM 0.35: run `make test-vllm-newest`"),
    pytest.mark.full,
]

SPECULATIONS = {"plain": None, "mtp": {"method": "mtp", "num_speculative_tokens": 2}}


@pytest.mark.parametrize("drafter", SPECULATIONS)
async def test_new_workers_resume_from_the_folder_with_and_without_a_handoff(drafter, tmp_path, caplog):
    settings = {"speculation": SPECULATIONS[drafter], "tiers": disk(tmp_path / "cache")}
    prompts = [random_tokens(length) for length in (300, 505, 280)]
    async with v4_pair(tmp_path / "before", "grpc", **settings) as pair:
        for prompt in prompts:
            prompt += [*(await turn(pair, prompt, 12))[0].tokens, 3, 4, 5]
            await flush(pair.source.worker, pair.sink.worker)
    async with v4_pair(tmp_path / "after", "grpc", **settings) as pair:
        handed, _, computed = await turn(pair, prompts[0])
        assert (handed.cached_tokens, computed) == (256, len(prompts[0]) - 256)
        assert await pair.source.metric("baton_tier_hit_tokens_total") == 256
        # The first of these resumes within its last answer.
        for prompt, point in zip(prompts[1:], (512, 256), strict=True):
            alone = await pair.sink.ask(asked := greedy(prompt))
            await assert_answered(pair, [asked], [alone])
            assert alone.cached_tokens == point
        assert await pair.sink.metric("baton_tier_hit_tokens_total") == 768
    assert not [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
