"""Parts of the plug-in against SGLang's own functions, in this process."""

import numpy as np
import pytest
import torch

from tests.support.engines import request
from tests.support.sglang_workers import needs_sglang, worker_config, write_model
from workers.api.vllm_options import UnsupportedError
from workers.checkpoint.files import locate
from workers.engines.base.matchers import Matchers

pytestmark = [needs_sglang, pytest.mark.full]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return locate(str(write_model(tmp_path_factory.mktemp("model"))), weights=True)


def test_a_hook_that_sglang_could_not_apply_is_named(monkeypatch):
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from workers.engines.sglang.ranks import hooks

    monkeypatch.setattr(hooks, "_HOOKS", {"disaggregation.utils.renamed": (HookType.AFTER, print)})
    try:
        hooks.register_hooks()
        HookRegistry.apply_hooks()
        with pytest.raises(UnsupportedError, match=r"hook on disaggregation\.utils\.renamed does not fit"):
            hooks.require_hooks()
    finally:
        HookRegistry.reset()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"page_size": "large"}, "page_size is 'large': Input should be a valid integer"),
        ({"page_sise": 8}, "no option page_sise; did you mean page_size"),
        ({"speculative_algorithm": "standalone"}, "cannot start STANDALONE drafts from a handoff"),
    ],
)
def test_an_option_that_cannot_work_is_refused(checkpoint, options, words):
    from workers.engines.sglang.ranks.arguments import server_arguments

    config = worker_config("decode", checkpoint.path, options).engine
    with pytest.raises(UnsupportedError, match=words):
        server_arguments(config, checkpoint, on_cpu=True)


async def test_each_draft_in_a_tree_gets_the_mask_of_its_own_path_and_the_grammar_stays(checkpoint):
    from sglang.srt.sampling.grammar_mask import traverse_tree
    from tokenizers import Tokenizer

    from workers.engines.sglang.ranks.grammar import Grammar, traverse_drafts

    tokenizer = Tokenizer.from_file(str(checkpoint.path / "tokenizer.json"))
    grammar = Grammar(await Matchers(checkpoint).matcher(request([5], grammar='start: "abe" | "ac" | "xy"')))
    # The root's children are a, q and x. Those of a are b and c.
    tokens = torch.tensor([0, *map(tokenizer.token_to_id, "aqxbc")])
    children, siblings = torch.tensor([1, 4, -1, -1, -1, -1]), torch.tensor([-1, 2, 3, -1, 5, -1])

    def allowed(row):
        bits = np.flatnonzero(np.unpackbits(row.numpy().view(np.uint8), bitorder="little"))
        return tokenizer.decode(bits.tolist()) if len(bits) < 9 else "any"

    for _ in range(2):
        masks = grammar.allocate_vocab_mask(checkpoint.vocab_size, len(tokens), "cpu")
        traverse_drafts(traverse_tree, children, siblings, tokens, grammar, masks)
        assert list(map(allowed, masks)) == ["ax", "bc", "any", "y", "e", "any"]


def test_the_hash_of_a_draw_is_murmur3():
    from workers.engines.sglang.ranks.sampling import hash_draws

    # Of 16 zero bytes, and of bytes 0 to 15.
    seeds = torch.tensor([0, 0x0706050403020100]).to(torch.uint64)
    hashes = hash_draws(None, seeds, torch.tensor([0, 0x0B0A0908]), torch.tensor([0, 0x0F0E0D0C]))
    assert hashes.numpy().diagonal().tolist() == [0x8134CDF8, 0x191573DD]


def test_quoted_numbers_and_switches_mean_what_plain_ones_do(checkpoint):
    from workers.engines.sglang.ranks.arguments import server_arguments

    plain = {"page_size": 8, "mem_fraction_static": 0.5, "disable_radix_cache": False, "dtype": "float32"}
    quoted = {name: str(value).lower() for name, value in plain.items()}
    arguments = server_arguments(worker_config("prefill", checkpoint.path, quoted).engine, checkpoint, True)
    assert {name: getattr(arguments, name) for name in plain} == plain
