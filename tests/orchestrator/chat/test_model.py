import json

import pytest
from tokenizers import Tokenizer, decoders, models

from orchestrator.chat.model import load_model
from orchestrator.config.api import ApiSettings


@pytest.mark.parametrize(
    ("profile", "template", "text"),
    [
        ("v4", None, "<think></think>｜DSML｜"),
        (None, "a", "<think></think>"),
        (None, None, "<think></think>"),
    ],
)
def test_the_markers_that_the_format_reads_keep_their_text(tmp_path, profile, template, text):
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<think>", "</think>", "｜DSML｜", "<|im_end|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"model_type": "llama", "vocab_size": 5, "max_position_embeddings": 64, "eos_token_id": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    assert load_model(ApiSettings(str(tmp_path), profile=profile)).vocabulary.decode([1, 2, 3, 4]) == text
