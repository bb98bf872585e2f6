"""The shipped config for V4-Flash, through SGLang's own defaults and checks for an RTX PRO 6000."""

import json
import os
from dataclasses import replace
from unittest import mock

import pytest

from orchestrator.config.sources import load_config
from tests.support.paths import ROOT
from tests.support.sglang_models.v4 import FLASH
from tests.support.sglang_workers import needs_sglang
from workers.checkpoint.files import Checkpoint

pytestmark = [needs_sglang, pytest.mark.full]

CONFIG = ROOT / "configs" / "v4-flash-4p4d-sglang.yaml"
CARD = {"is_cuda": True, "is_sm120": True, "is_blackwell": True, "has_flashinfer": True, "has_amx": False}
CARD |= {"device_sm": 120, "device_capability": (12, 0)}
# The keys by which SGLang knows NVIDIA's checkpoint, and one that has DSpark's layers.
NVFP4 = {"quant_method": "fp8", "quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "group_size": 16}
NVFP4 |= {"activation_scheme": "dynamic", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
DSPARK = {"dspark_block_size": 5, "dspark_target_layer_ids": [40, 41, 42], "dspark_markov_rank": 16}


def resolve(folder, role, **more):
    from sglang.srt.arg_groups import memory_hook
    from sglang.srt.arg_groups.model_override_base import resolved_view
    from sglang.srt.runtime_context import override_platform

    from workers.engines.sglang.ranks.arguments import server_arguments

    model = FLASH | DSPARK | {"quantization_config": NVFP4, "max_position_embeddings": 1 << 20}
    (folder / "config.json").write_text(json.dumps(model))
    engine = load_config({}, {}, CONFIG).worker(role, host="127.0.0.1", threads=1).engine
    engine.sglang_options.update(more, device="cuda")
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(memory_hook, "get_device_memory_capacity", return_value=96 * 1024),
        override_platform(**CARD),
    ):
        arguments = server_arguments(replace(engine, role=role), Checkpoint(folder, model), on_cpu=False)
        arguments.resolve_once()
        arguments.check_server_args()
    return engine.sglang_options, resolved_view(arguments)


@pytest.mark.parametrize("drafter", [{}, {"speculative_algorithm": "DSPARK"}], ids=["plain", "dspark"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_sglang_keeps_every_option(tmp_path, role, drafter):
    given, resolved = resolve(tmp_path, role, **drafter)
    assert {name: getattr(resolved, name) for name in given} == given
    assert (resolved.disaggregation_mode, resolved.attention_backend) == (role, "dsv4")
    assert (resolved.page_size, resolved.context_length) == (256, 393216)


def test_sglang_alone_would_choose_experts_kernels_for_other_cards(tmp_path):
    _, resolved = resolve(tmp_path, "decode", moe_runner_backend="auto")
    assert resolved.moe_runner_backend == "flashinfer_trtllm_routed"
