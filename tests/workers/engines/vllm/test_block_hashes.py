"""The keys of vLLM's prefix cache. These need no vLLM."""

import random
from types import SimpleNamespace

import pytest

from workers.engines.vllm.block_hashes import BlockHasher


def keys(hasher, tokens, salt=None, steps=None):
    """As a request gets them whose tokens come in steps of these sizes."""
    request = SimpleNamespace(block_hashes=[], cache_salt=salt, num_tokens=0)
    while request.num_tokens < len(tokens):
        request.all_token_ids = tokens[: request.num_tokens + (steps() if steps else len(tokens))]
        request.num_tokens = len(request.all_token_ids)
        request.block_hashes += hasher(request)
    return request.block_hashes


@pytest.mark.parametrize("lookahead", [0, 1, 5])
@pytest.mark.parametrize("block", [4, 12, 32, 48])
def test_a_key_names_exactly_the_salt_and_the_tokens_that_its_block_depends_on(block, lookahead):
    pick, hasher = random.Random(0), BlockHasher(block, lookahead)
    tokens = [pick.choice([0, 1, 2**31]) for _ in range(150)]
    whole = keys(hasher, tokens)
    assert len(set(whole)) == (len(tokens) - lookahead) // block
    assert keys(hasher, tokens, steps=lambda: 1) == whole
    assert keys(hasher, tokens, steps=lambda: pick.randrange(70)) == whole
    assert set(whole).isdisjoint(keys(hasher, tokens, salt="another tenant"))
    for position in range(len(tokens)):
        shared = max(0, position - lookahead) // block
        changed = keys(hasher, [*tokens[:position], 7, *tokens[position + 1 :]])
        assert changed[:shared] == whole[:shared] == keys(hasher, tokens[:position])
        assert set(whole).isdisjoint(changed[shared:])
