"""The rows of a step's grammar masks, in the form of each supported release."""

import numpy as np
import pytest
from tokenizers import Tokenizer

from tests.support.tiny_llama import CONFIG, EOS, write_tiny_llama
from tests.support.vllm_workers import needs_vllm
from workers.engines.base.grammar import Matcher, grammar_tokenizer

pytestmark = needs_vllm

VOCABULARY, ANY = CONFIG["vocab_size"], "*"


@pytest.mark.parametrize("packed", [True, False], ids=["0.32", "0.35"])
def test_each_draft_that_the_grammar_allows_is_followed_by_its_mask(tmp_path, monkeypatch, packed):
    from workers.engines.vllm import masks

    monkeypatch.setattr(masks, "_PACKED", packed)
    tokenizer = Tokenizer.from_file(str(write_tiny_llama(tmp_path) / "tokenizer.json"))
    start = Matcher.compile(grammar_tokenizer(tokenizer, VOCABULARY, [EOS]), "start: /[ab][cd][ef]/")
    a, c, e, z = tokenizer.encode("acez").ids
    cases = {
        "allowed": ([a, c], ["ab", "cd", "ef"]),
        "none": ([], ["ab"]),
        "forbidden": ([a, z, e], ["ab", "cd", ANY, ANY]),
        "unknown": ([-1], ["ab", ANY]),
        "complete": ([a, c, e], ["ab", "cd", "ef", ANY]),
    }
    drafts = {name: tokens for name, (tokens, _) in cases.items()}
    # They share a matcher, so one that moved would show.
    output, failures = masks.step_masks(dict.fromkeys(cases, start), drafts, 3, VOCABULARY)
    bits = np.unpackbits(output.grammar_bitmask.view(np.uint8), axis=1, bitorder="little")
    rows = [ANY if row.all() else tokenizer.decode(row.nonzero()[0].tolist()) for row in bits]
    assert rows == [row for _, own in cases.values() for row in (own if packed else [*own, *ANY * 3][:4])]
    assert not failures
    if packed:
        assert output.num_acceptable_drafts == [2, 0, 1, 0, 2]
