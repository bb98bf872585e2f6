"""A session outlives a clean restart of the whole server, and stays its key's own."""

import pytest

from tests.support.cluster import serve
from tests.support.completions import complete, prompt_of
from tests.support.tiny_llama import write_tiny_llama

pytestmark = pytest.mark.full

OURS, THEIRS = "sk-ours-0123456789", "sk-theirs-0123456789"


def complete_as(key, baton, prompt, count):
    baton.http.headers["x-api-key"] = key
    return complete(baton, prompt, count)


def test_the_next_turn_after_a_restart_is_cached_for_its_key_alone(tmp_path):
    model = write_tiny_llama(tmp_path / "model")
    (config := tmp_path / "baton.yaml").write_text(f"api_keys: [{OURS}, {THEIRS}]\n")
    flags = {
        "config": config,
        "cache_tokens": 4096,
        "disk_cache_dir": tmp_path / "cache",
        "disk_cache_gib": 0.1,
    }
    with serve(model, **flags) as baton:
        # Most of the context is the answer, which only the decode worker has.
        first = complete_as(OURS, baton, prompt_of(150, "first"), 350)
    prompt = [*first.prompt, *first.tokens, *prompt_of(20, "next")]
    with serve(model, **flags) as baton:
        theirs, ours = (complete_as(key, baton, prompt, 8) for key in (THEIRS, OURS))
    assert theirs.cached_tokens == 0
    assert ours.cached_tokens >= 0.9 * len(prompt)
    assert (ours.tokens, ours.logprobs) == (theirs.tokens, theirs.logprobs)
