"""What a drafter adds to the pages' identity, and which ones are refused. These need no vLLM."""

from types import SimpleNamespace

import pytest

from workers.api.vllm_options import UnsupportedError
from workers.checkpoint.files import Checkpoint
from workers.engines.vllm.drafter import check_drafter, drafter_identity


def config_of(model, ahead=1, connector="BatonConnector"):
    drafter = SimpleNamespace(model=str(model), revision=None, quantization=None)
    return SimpleNamespace(
        speculative_config=SimpleNamespace(method="eagle", draft_model_config=drafter),
        kv_transfer_config=SimpleNamespace(kv_connector=connector),
        num_lookahead_tokens=3,
        num_prefill_lookahead_tokens=ahead,
    )


def test_a_drafter_is_named_by_its_files_in_a_folder_or_the_hubs_cache(tmp_path, monkeypatch):
    repository, revision = tmp_path / "models--org--head", "0" * 40
    (folder := repository / "snapshots" / revision).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    for name in ("config.json", "pytorch_model.bin", "README.md"):
        (folder / name).write_text("{}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    def files(drafter, model):
        identity = drafter_identity(config_of(drafter), Checkpoint(model, {}), list)
        return identity.get("drafter.files")

    expected = [folder / "config.json", folder / "pytorch_model.bin"]
    assert files(folder, tmp_path) == files("org/head", tmp_path) == expected
    # The model's own weights have been hashed already.
    assert files(folder, folder) is None


def test_several_mtp_layers_are_refused_only_where_pages_are_sealed():
    with pytest.raises(UnsupportedError, match="several MTP layers"):
        check_drafter(config_of("model", ahead=2))
    check_drafter(config_of("model", ahead=2, connector="OpaqueConnector"))
