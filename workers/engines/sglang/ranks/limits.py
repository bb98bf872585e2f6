"""What a rank tells its worker of the SGLang that it has started."""

from typing import Any

from sglang import __version__
from sglang.srt.runtime_context import get_disagg, get_exec, get_parallel, get_schedule, get_spec

from transfer.pages.layout import Layout
from transfer.pages.store import PageStore
from workers.engines.sglang.messages import Hello

_PROMPT_MARGIN = 6
"""SGLang refuses a prompt this close to its limit, though an answer may grow into the same room."""


def describe(scheduler: Any, args: Any, store: PageStore | None, address: str) -> Hello:
    """`args` is SGLang's `KVArgs`. Neither it nor `store` is there without a prefill pool."""
    # A decode server admits a prompt only with room to go on. Both pools must take the same requests.
    spare = 2 * scheduler.page_size + (get_disagg().num_reserved_decode_tokens if store else 0)
    max_length = min(scheduler.max_req_input_len + _PROMPT_MARGIN, scheduler.max_total_num_tokens - spare)
    if max_length < 2:
        raise ValueError(
            f"a cache of {scheduler.max_total_num_tokens} tokens is too small; it keeps {spare} spare"
        )
    return Hello(
        rank=get_parallel().tp_rank,
        ranks=get_parallel().tp_size,
        address=address,
        layout=store.layout if store else Layout(()),
        pool_pages={name: len(views[0]) for name, views in store.segments.items()} if store else {},
        identity=_identity(scheduler, args),
        max_length=max_length,
        max_sequences=scheduler.max_running_requests,
        step_tokens=scheduler.chunked_prefill_size or get_schedule().max_prefill_tokens,
        speculates=not scheduler.spec_algorithm.is_none(),
        on_cpu=scheduler.device == "cpu",
    )


def _identity(scheduler: Any, args: Any) -> dict[str, str]:
    model = scheduler.model_config
    identity = {
        "engine": f"sglang {__version__}",
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": str(model.quantization),
        "kv_cache_dtype": str(scheduler.tp_worker.model_runner.kv_cache_dtype_str),
        "tensor_parallel_size": str(get_parallel().tp_size),
        "deterministic": str(get_exec().deterministic.enable_deterministic_inference),
    }
    if args:
        pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
        order = args.kv_layout, getattr(pool, "kv_cache_layout", None), args.swa_kv_cache_layout
        identity["kv_layout"] = " ".join(map(str, order))
    # N-grams have no cache, so such a worker can use anyone's pages.
    if not (scheduler.spec_algorithm.is_none() or scheduler.spec_algorithm.is_ngram()):
        spec = get_spec()
        identity["drafter"] = f"{spec.speculative_algorithm}, top {spec.speculative_eagle_topk}"
        identity["drafter.quantization"] = str(spec.speculative_draft_model_quantization)
    return identity
