"""What an answer reports as cached, through real workers."""

from tests.support.deepseek import write_variant
from tests.support.engines import random_tokens, request
from tests.support.pools import metric, pools


async def test_a_sink_that_holds_every_page_has_nothing_computed_and_reports_it_all_cached(tmp_path):
    """V4 has all of these pages from the first time, but no hit, since the length is no resume point."""
    prompt = random_tokens(33)
    async with pools(write_variant("v4", tmp_path), prefill=1, decode=1) as cluster:
        prefill, _ = cluster.workers
        first = await cluster.generate(request(prompt, 2))
        again = await cluster.generate(request(prompt, 2))
        await cluster.wait_idle()
        assert (first.cached_tokens, again.cached_tokens) == (0, 32)
        assert metric(prefill, "baton_prompt_tokens_total") == 32
    assert again.bits == first.bits
