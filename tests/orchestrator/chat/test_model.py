import json

import pytest
from tokenizers import Tokenizer, decoders, models

from orchestrator.chat.conversation import Conversation, Message
from orchestrator.chat.model import load_model
from orchestrator.config.api import ApiSettings
from orchestrator.text.cache import TenantCache


def small_model(folder, profile, template):
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(["<think>", "</think>", "｜DSML｜", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": "llama", "vocab_size": 5, "max_position_embeddings": 64, "eos_token_id": 4}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return load_model(ApiSettings(str(folder), profile=profile))


@pytest.mark.parametrize(
    ("profile", "template", "text"),
    [
        ("v4", None, "<think></think>｜DSML｜"),
        (None, "a", "<think></think>"),
        (None, None, "<think></think>"),
    ],
)
def test_the_markers_that_the_format_reads_keep_their_text(tmp_path, profile, template, text):
    assert small_model(tmp_path, profile, template).vocabulary.decode([1, 2, 3, 4]) == text


@pytest.mark.parametrize("profile", ["v4", None])
def test_every_way_to_a_prompt_keeps_to_its_tenants_cache(tmp_path, monkeypatch, profile):
    model, tenants = small_model(tmp_path, profile, "<|im_end|>{{ messages[0].content }}"), []
    monkeypatch.setattr(TenantCache, "get", lambda self, tenant, key: tenants.append(tenant))
    model.chat.prompt(Conversation([Message("user", "a")]), "key-1")
    model.encode_raw("<think>a", "key-2", add_special_tokens=False)
    assert set(tenants) == {"key-1", "key-2"}
