import torch
from sglang.kernels.ops.kvcache import cache_move
from sglang.kernels.ops.speculative import cache_locs, eagle, spec_tree
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache import allocation
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from sglang.srt.models.llama import LlamaForCausalLM
from sglang.srt.models.llama_eagle import LlamaForCausalLMEagle
from sglang.srt.speculative.draft_utils import DraftBackendFactory
from torch.nn.functional import scaled_dot_product_attention

from tests.support.sglang_models.drafting import kernels


def _attend(backend, queries, keys, values, layer, batch, *_, **__):
    """It goes by positions alone, so it serves prompts, drafts and their verification alike."""
    places = KVWriteLoc(batch.out_cache_loc, window_locs=window_write_locs(backend.runner_ids, None))
    backend.kv_layers.layer(layer.layer_id).store(layer, places, keys, values)
    cache, rows = backend.kv_layers.read(layer.layer_id), batch.req_pool_indices
    is_prompt = batch.forward_mode.name == "EXTEND"
    sizes = batch.extend_seq_lens.tolist() if is_prompt else len(queries) // len(rows)
    parts = queries.reshape(len(queries), -1, layer.qk_head_dim).split(sizes)
    results = []
    for row, part, positions in zip(rows, parts, batch.positions.split(sizes), strict=True):
        slots = backend.req_to_token_pool.req_to_token[row, : positions[-1] + 1]
        by_head = (each.transpose(0, 1) for each in (part, cache.key()[slots], cache.value()[slots]))
        mask = torch.arange(len(slots)) <= positions[:, None]
        result = scaled_dot_product_attention(*by_head, mask, scale=layer.scaling, enable_gqa=True)
        results.append(result.transpose(0, 1).flatten(1))
    return torch.cat(results)


def _for_each_step(factory):
    backend = TorchNativeAttnBackend(factory.draft_model_runner)
    backend.attn_backends = [backend] * factory.speculative_num_steps
    return backend


TorchNativeAttnBackend.forward_extend = TorchNativeAttnBackend.forward_decode = _attend
DraftBackendFactory.create_decode_backend = _for_each_step
DraftBackendFactory.create_draft_extend_backend = lambda factory: None
for module in (allocation, cache_locs, cache_move, eagle, spec_tree):
    vars(module).update({name: kernel for name, kernel in vars(kernels).items() if name.endswith("_cpu")})

EntryClass = [LlamaForCausalLM, LlamaForCausalLMEagle]
