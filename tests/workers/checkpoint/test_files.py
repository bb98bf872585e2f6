"""A model that cannot be served is refused in one line, and before its weights are fetched."""

import json
import os
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors

from workers.checkpoint.files import CheckpointError, locate
from workers.engines.torch.servable import check_servable

CONFIG = {"model_type": "llama", "vocab_size": 10, "max_position_embeddings": 20, "eos_token_id": 1}
DENSE_GRANITE = {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"],
    "num_local_experts": 0,
    "position_embedding_type": "rope",
}


def folder(path, weights=True, **config):
    (path / "config.json").write_text(json.dumps(CONFIG | config))
    (path / "tokenizer.json").touch()
    if weights:
        (path / "model.safetensors").touch()
    return str(path)


def refusal(model):
    with pytest.raises(CheckpointError) as raised:
        check_servable(locate(model, weights=False))
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_a_config_as_people_save_it(tmp_path):
    folder(tmp_path)
    text = json.dumps(CONFIG | {"rope_scaling": None, "quantization_config": None}, indent=1)
    (tmp_path / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 1]}')
    check_servable(checkpoint := locate(str(tmp_path), weights=True))
    assert (checkpoint.max_length, checkpoint.vocab_size, checkpoint.stop_tokens) == (20, 10, (1, 2))


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("spelling", ["<end>", {"content": "<end>", "lstrip": False}])
def test_the_tokenizers_end_of_sequence_stops_an_answer_too(tmp_path, file, spelling):
    folder(tmp_path, eos_token_id=0)
    added = [{"id": 3, "content": "<pad>"}, {"id": 7, "content": "<end>"}]
    (tmp_path / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    (tmp_path / file).write_text(json.dumps({"eos_token": spelling, "pad_token": "<pad>"}))
    assert locate(str(tmp_path), weights=False).stop_tokens == (0, 7)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("kind", "stated", "original", "factor", "context"),
    [
        ({"rope_type": "yarn"}, 8192, 8192, 2.0, 16384),
        ({"type": "yarn"}, 40960, 32768, 4.0, 131072),  # Qwen3, as its model card extends it.
        ({"type": "yarn"}, 163840, 4096, 40, 163840),  # DeepSeek V3.2
        ({"type": "yarn"}, 65536, 4096, 40, 65536),
        ({"rope_type": "llama3"}, 8192, 8192, 8.0, 8192),
    ],
)
def test_yarn_extends_a_context_that_does_not_count_it(
    tmp_path, key, kind, stated, original, factor, context
):
    rope = kind | {"factor": factor, "original_max_position_embeddings": original}
    model = folder(tmp_path, max_position_embeddings=stated, **{key: rope})
    checkpoint = locate(model, weights=False)
    assert checkpoint.max_length == context
    assert checkpoint.context_override == ({} if context == stated else {"max_position_embeddings": context})


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "gpt2"}, "'gpt2'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised; use --engine vllm"),
        ({"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 8}, "sliding-window"),
        ({"rope_scaling": {"type": "dynamic"}}, "'dynamic'"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        (DENSE_GRANITE | {"layer_types": ["attention", "mamba"]}, "Mamba"),
        (DENSE_GRANITE | {"num_local_experts": 4}, "experts"),
        (DENSE_GRANITE | {"position_embedding_type": "nope"}, "rotary"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"weights": False}, "lacks its weights"),
    ],
)
def test_refusals_name_the_cause(tmp_path, config, cause):
    assert cause in refusal(folder(tmp_path, **config))


def test_an_index_tells_the_size_before_any_shard_is_there(tmp_path):
    index = {"metadata": {"total_size": 2**50}, "weight_map": {"a": "model-1.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "GiB; use --engine vllm" in refusal(folder(tmp_path, weights=False))


def test_folders_that_hold_no_model(tmp_path):
    for path in ("./absent", str(tmp_path / "absent"), "a/b/c", ""):
        assert "is not a folder" in refusal(path)
    assert "no config.json" in refusal(str(tmp_path))
    for text in ("{", "[]"):
        (tmp_path / "config.json").write_text(text)
        assert "config.json" in refusal(str(tmp_path))


RESPONSE = SimpleNamespace(headers={}, request=None)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (errors.RepositoryNotFoundError("404\nmore", response=RESPONSE), "nor a model on the hub"),
        (errors.GatedRepoError("403", response=RESPONSE), "gated"),
        (errors.LocalEntryNotFoundError("offline"), "cannot be reached"),
        (OSError("No space left\nmore"), "No space left"),
    ],
)
def test_hub_failures(monkeypatch, error, cause):
    def download(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert cause in refusal("some/model")


def test_the_hub_is_asked_only_for_what_the_cache_lacks(monkeypatch, tmp_path):
    asked = []

    def download(name, revision, allow_patterns, local_files_only=False):
        asked.extend([] if local_files_only else [name])
        return folder(tmp_path, weights=not local_files_only)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    check_servable(locate("some/model", weights=False))
    assert not asked
    locate("some/model", weights=True)
    locate("some/model", weights=True)
    assert asked == ["some/model"]


@pytest.mark.parametrize("exposed", ["org", "org/model", "owner"])
def test_another_users_folder_does_not_stand_in_for_a_hub_name(tmp_path, monkeypatch, exposed):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    tmp_path.chmod(0o1777)
    monkeypatch.chdir(tmp_path)
    (model := tmp_path / "org" / "model").mkdir(0o755, parents=True)
    folder(model)
    assert locate("org/model", weights=True).path.samefile(model)
    if exposed != "owner":
        (tmp_path / exposed).chmod(0o777)
    elif os.geteuid() == 0:
        os.chown(model.parent, 54321, -1)
    else:
        pytest.skip("only root can give a file away")
    assert "give ./org/model or an absolute path" in refusal("org/model")
    for spelling in ("./org/model", str(model)):
        assert locate(spelling, weights=True).path.samefile(model)
