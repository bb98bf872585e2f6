"""vLLM's engine core on DeepSeek-V4-Flash's real cache, with the forward pass replaced.

The specs come from vLLM's model, built without weights; groups, views and scheduler are vLLM's too. A step
writes bytes that depend on the layer and the tokens so far, and checks every byte that attention could read.
Steps run on a thread of their own and are scheduled ahead, as on a GPU. With a drafter, some drafts are
accepted, and the others leave wrong bytes behind.
"""

import itertools
import json
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
import vllm
import vllm.v1.worker.cpu.shm  # Stands in for CUDA events, as in vLLM's CPU worker.
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    cleanup_dist_env_and_memory,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.utils import allocate_kv_cache

from tests.support.flash import CACHE_SHAPE, VOCABULARY
from workers.checkpoint.tiny_model import write_tiny_model

OLD = vllm.__version__.startswith("0.32.")
FLASH = CACHE_SHAPE | {
    "hidden_act": "silu",
    "q_lora_rank": 128,
    "o_groups": 8,
    "o_lora_rank": 128,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_hash_layers": 3,
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "hc_eps": 1e-6,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024},
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
# For each method: what a checkpoint with that drafter adds to its config, and the drafter's layers.
DRAFTERS = {
    "mtp": ({"num_nextn_predict_layers": 1}, 1),
    "dspark": (
        {"dspark_block_size": 5, "dspark_target_layer_ids": [40, 41, 42], "dspark_markov_rank": 16},
        3,
    ),
}
_NOISE = np.random.default_rng(0).integers(0, 256, 1 << 16, dtype=np.uint8)
_WRONG = 1
"""The key of a draft that is not accepted."""
_layers = {}

if not OLD:
    # No kernel runs here, and only on x86 does this release refuse to start without triton-cpu.
    _check_config = CpuPlatform.check_and_update_config

    def _check_config_without_triton(config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            _check_config(config)

    CpuPlatform.check_and_update_config = staticmethod(_check_config_without_triton)


def write_flash(path, method=None):
    """The weights are another model's, and are never loaded."""
    write_tiny_model("v4", path)
    (path / "config.json").write_text(json.dumps(FLASH | (DRAFTERS[method][0] if method else {})))
    return path


def _cache_layers(config):
    """vLLM's cache layers by name, each with its spec, or from 0.35 on with its config."""
    method = config.speculative_config and config.speculative_config.method
    if method not in _layers:
        with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            initialize_model_parallel()
            with set_default_torch_dtype(torch.bfloat16), torch.device("meta"):
                initialize_model(config)
                if method:
                    _add_drafter(config, DRAFTERS[method][1])
            layers = config.compilation_config.static_forward_context
            describe = attn_utils.get_kv_cache_spec if OLD else attn_utils.get_kv_cache_layer_configs
            _layers[method] = {name: (layers[name], kept) for name, kept in describe(config).items()}
            cleanup_dist_env_and_memory()
    return _layers[method]


def _add_drafter(config, count):
    """vLLM builds V4's drafters only for GPUs. Their caches are those of decoder layers after the model's."""
    from vllm.models.deepseek_v4.cpu.model import DeepseekV4DecoderLayer

    layers = config.compilation_config.static_forward_context
    own = set(layers)
    for number in range(count):
        DeepseekV4DecoderLayer(config, f"model.layers.{FLASH['num_hidden_layers'] + number}")
    for name in layers.keys() - own:
        layers[name].is_draft_layer = True


def _ratio_and_window(kept):
    spec, policy = (kept, kept) if OLD else (kept.spec, kept.manager_config.params)
    return spec.tokens_per_state, getattr(policy, "sliding_window", None)


@dataclass
class _Sequence:
    tokens: list
    blocks: list
    forced: list | None
    has_drafts: bool = False


class ScriptedExecutor(Executor):
    latest = None

    def _init_executor(self):
        config = self.vllm_config
        # Undo what vLLM turns off on a CPU.
        config.scheduler_config.async_scheduling = config.scheduler_config.enable_chunked_prefill = True
        config.scheduler_config.max_num_batched_tokens = 96
        config.cache_config.enable_prefix_caching = True
        self.layers = _cache_layers(config)
        config.cache_config.cache_dtype = "fp8_ds_mla"
        config.compilation_config.static_forward_context = {
            name: pair[0] for name, pair in self.layers.items()
        }
        self.wrong, self.checked, self.zeroed = [], 0, 0
        self.before_step = lambda plan: None
        self.drafter = {name for name, (layer, _) in self.layers.items() if vars(layer).get("is_draft_layer")}
        self._sequences = {}
        self._device = ThreadPoolExecutor(1)
        ScriptedExecutor.latest = self

    @classmethod
    def supports_async_scheduling(cls):
        return True

    def get_kv_cache_specs(self):
        return [{name: spec for name, (_, spec) in self.layers.items()}]

    get_kv_cache_layer_configs = get_kv_cache_specs

    def get_supported_kv_cache_layouts(self):
        backends = list(dict.fromkeys(layer.get_attn_backend() for layer, _ in self.layers.values()))
        return [[layout.name for layout in get_supported_kv_cache_layouts(backends)]]

    def determine_available_memory(self):
        return [self.cache_config.kv_cache_memory_bytes]

    def initialize_from_config(self, configs):
        (config,) = configs
        self.groups = [group.layer_names for group in config.kv_cache_groups]
        self.caches = allocate_kv_cache(config, "cpu", self.cache_config.get_resolved_kv_cache_layout())
        self.bytes = {name: cache.view(torch.uint8).numpy()[:, 0] for name, cache in self.caches.items()}
        self.connector = KVConnectorFactory.create_connector(self.vllm_config, KVConnectorRole.WORKER, config)
        self.connector.register_kv_caches(self.caches)

    def get_kv_connector_handshake_metadata(self):
        return [{(0, 0): self.connector.get_handshake_metadata()}]

    def collective_rpc(self, method, *args, **kwargs):
        return []

    def check_health(self):
        pass

    def execute_model(self, plan, non_block=False):
        self._queued = self._device.submit(self._step, plan)
        return self._queued

    def sample_tokens(self, grammar, non_block=False):
        return self._queued

    def _step(self, plan):
        self.before_step(plan)
        self.connector.bind_connector_metadata(plan.kv_connector_metadata)
        for block in plan.new_block_ids_to_zero or ():
            self.zero(block)
        starts = self._follow(plan)
        sampled = [
            self._forward(name, starts[name], count, len(plan.scheduled_spec_decode_tokens.get(name, ())))
            for name, count in plan.num_scheduled_tokens.items()
        ]
        self.connector.wait_for_save()
        self.connector.get_transfer_results(plan.finished_req_ids)
        names = list(plan.num_scheduled_tokens)
        rows = {"req_id_to_index": {name: row for row, name in enumerate(names)}} if OLD else {}
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, **rows)

    def zero(self, block):
        self.zeroed += 1
        for cache in self.bytes.values():
            cache[block] = 0

    def _follow(self, plan):
        starts, running = {}, plan.scheduled_cached_reqs
        for new in plan.scheduled_new_reqs:
            tokens = new.prefill_token_ids or new.prompt_token_ids
            blocks, forced = [list(g) for g in new.block_ids], new.sampling_params.allowed_token_ids
            self._sequences[new.req_id] = _Sequence(list(tokens), blocks, forced)
            starts[new.req_id] = new.num_computed_tokens
        for i, name in enumerate(running.req_ids):
            sequence = self._sequences[name]
            # The scheduler counts on the drafts of a step in flight.
            starts[name] = min(running.num_computed_tokens[i], len(sequence.tokens) - 1)
            if OLD and name in running.resumed_req_ids:
                sequence.blocks = [[] for _ in self.groups]
            for held, more in zip(sequence.blocks, running.new_block_ids[i] or (), strict=False):
                held += more
        return starts

    def _forward(self, name, start, count, drafts):
        sequence, end, sampled = self._sequences[name], start + count, []
        if end >= len(sequence.tokens):
            accepted = min(drafts, next_token(sequence.tokens) % (drafts + 2)) if sequence.has_drafts else 0
            for _ in range(1 + accepted):
                sampled += sequence.forced or [next_token(sequence.tokens)]
                sequence.tokens.append(sampled[-1])
            sequence.has_drafts = True
        right = len(sequence.tokens) - 1 if sampled else end
        # A drafter also writes the tokens that it proposes.
        ahead = min(end + self.vllm_config.num_lookahead_tokens, self.model_config.max_model_len)
        keys = prefix_keys(sequence.tokens[: right + 1])
        wrong = [_WRONG] * (ahead - right)
        own = np.array(keys[:right] + wrong)
        # MTP's state for a token comes from the token after it too. DSpark's does not.
        looks_ahead = self.drafter and self.speculative_config.method == "mtp"
        drafted = np.array(keys[1:] + wrong) if looks_ahead else own
        for blocks, layers in zip(map(np.array, sequence.blocks), self.groups, strict=True):
            for layer in layers:
                if layer in self.drafter:
                    self._layer(layer, blocks, drafted, start, ahead)
                else:
                    self._layer(layer, blocks, own, start, end)
        return sampled

    def _layer(self, layer, blocks, keys, start, end):
        cache, (ratio, window) = self.bytes[layer], _ratio_and_window(self.layers[layer][1])
        _, slots, width = cache.shape
        rows = np.lib.stride_tricks.sliding_window_view(_NOISE, width)

        def states(first, last):
            numbers = np.arange(first, last)
            picks = (keys[(numbers + 1) * ratio - 1] + zlib.crc32(layer.encode())) % len(rows)
            return (blocks[numbers // slots], numbers % slots), rows[picks]

        where, expected = states(max(0, start + 1 - window) if window else 0, start // ratio)
        self.checked += expected.size
        if not np.array_equal(cache[where], expected):
            self.wrong.append((layer, start))
        where, written = states(start // ratio, end // ratio)
        assert where[0].all(), "a write to the null block"
        cache[where] = written


def prefix_keys(tokens):
    return list(itertools.accumulate(tokens, lambda key, token: zlib.crc32(b"%d" % token, key), initial=0))[
        1:
    ]


def next_token(tokens):
    return prefix_keys(tokens)[-1] % VOCABULARY
