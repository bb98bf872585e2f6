"""Which of SGLang's options a pool may set. Imports neither SGLang nor torch.

In the tables, a name that ends in `*` stands for all that begin so.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from workers.api.vllm_options import UnsupportedError

SUPPORTED_VERSIONS = ("1.0",)

# The flags of SGLang's command line that are not named as their fields are, and the usual short forms.
_ALIASES = {
    "attention_context_parallel_size": "attn_cp_size",
    "attention_data_parallel_size": "attn_dp_size",
    "context_bucket": "cuda_graph_prefill_max_context",
    "data_parallel_size": "dp_size",
    "decode_context_parallel_size": "dcp_size",
    "dp": "dp_size",
    "elastic_ep_join_mode": "ep_join_mode",
    "elastic_ep_join_rank_offset": "ep_join_rank_offset",
    "enable_hicache": "enable_hierarchical_cache",
    "enable_rocm_allreduce_fusion": "enable_aiter_allreduce_fusion",
    "ep": "ep_size",
    "expert_parallel_size": "ep_size",
    "fp4_gemm_backend": "fp4_gemm_runner_backend",
    "fp8_gemm_backend": "fp8_gemm_runner_backend",
    "hierarchical_sparse_attention_extra_config": "hisparse_config",
    "model": "model_path",
    "moe_data_parallel_size": "moe_dp_size",
    "nccl_init_addr": "dist_init_addr",
    "pipeline_parallel_size": "pp_size",
    "pp": "pp_size",
    "speculative_draft_model": "speculative_draft_model_path",
    "tensor_parallel_size": "tp_size",
    "tp": "tp_size",
}
_BATONS_OWN = {
    "admin_api_key": "admin_key",
    "api_key": "api_keys",
    "context_length": "max_length",
    "device": "device",
    "host": "host",
    "max_queued_requests": "max_requests",
    "model_path": "model",
    "port": "port",
    "revision": "revision",
    "sampling_defaults": "checkpoint_sampling",
    "served_model_name": "served_model_name",
    "tool_call_parser": "tool_format",
}
_REFUSED = {
    "Baton does the handoff": """
        disaggregation_mode disaggregation_transfer_backend disaggregation_bootstrap_port
        disaggregation_ib_device disaggregation_enable_kv_checksum disaggregation_decode_allocation_policy
        disaggregation_decode_first_token_stream optimistic_prefill_attempts enable_pd_role_switch
    """,
    "it brings state back from outside the handoff, where no digest covers it": """
        enable_hierarchical_cache hicache_* enable_hisparse hisparse_config enable_lmcache lmcache_*
        enable_flexkv flexkv_* enable_unified_cache_external_linker unified_cache_external_linker_*
        enable_linker_mla_dedup enable_hi_engram hi_engram_config radix_cache_backend
        disaggregation_decode_enable_radix_cache disaggregation_decode_radix_cache_prompt_only
        disaggregation_decode_enable_offload_kvcache disaggregation_decode_host_receive_threshold
    """,
    "it moves the memory that peers read": "enable_unified_memory enable_memory_saver",
    "it rebuilds windows outside the handoff, and only approximately": """
        enable_encoder_swa_bounded_replay enable_decoder_swa_bounded_replay
    """,
    "a handoff is between tensor-parallel ranks that each hold every token": """
        enable_dp_attention enable_prefill_cp cp_* enable_cp_* enable_dsa_cache_layer_split
        enable_kv_cache_sharding
    """,
    "a worker is one scheduler on one node, with the GPUs that Ray gives it": """
        use_ray base_gpu_id gpu_id_step node_rank dist_init_addr nccl_port gated_launch_port
        load_balance_method decoupled_spec_* spec_trace_dir elastic_ep_* ep_join_* max_ep_size
        enable_elastic_expert_backup checkpoint_engine_wait_weights_before_ready
    """,
    "no request can name an adapter": """
        enable_lora* lora_* max_lora* max_host_loras max_device_loras device_lora_eviction_policy
        experts_shared_outer_loras
    """,
    "its state would be lost when a request resumes on another worker": """
        enable_custom_logit_processor enable_watermark watermark_* dllm_* enable_session_radix_cache
        enable_streaming_session
    """,
    "Baton serves text generation only": """
        is_embedding prefill_only_disable_kv_cache enable_mis encoder_* language_only
        enable_adaptive_dispatch_to_encoder enable_multimodal enable_return_* return_*
        aux_hidden_state_capture enable_prefill_weight_versions asr_*
        allow_local_media_files allow_private_media_hosts allowed_local_media_paths allowed_media_domains
        media_url_* enable_mm_global_cache mm_global_cache_backend enable_prefix_mm_cache mm_io_worker_num
        mm_processor_worker_num mm_preprocess_cache_size_mb trust_mm_content_hashes
        enable_token_space_processor
    """,
    "Baton gives each request its place in the queue": """
        enable_priority_scheduling disable_priority_preemption default_priority_value
        abort_on_priority_when_disabled schedule_low_priority_values_first priority_scheduling_*
    """,
    "Baton's router renders prompts and parses answers, in the model's own format": """
        tokenizer_* detokenizer_* skip_tokenizer_init enable_dynamic_batch_tokenizer dynamic_batch_tokenizer_*
        enable_tokenizer_batch_encode disable_tokenizer_batch_decode chat_template hf_chat_template_name
        trust_request_chat_template default_chat_template_kwargs completion_template reasoning_parser
        strip_thinking_cache enable_strict_thinking tool_server constrained_json_* grammar_backend
        preferred_sampling_params allow_auto_truncate inkling2_tool_call_author_name_mode
    """,
    "Baton's router is the server, with its own API, logs, metrics and traces": """
        enable_response_store fastapi_root_path enable_http* http2_* grpc_* sidecar* ssl_* enable_ssl_refresh
        skip_server_warmup warmups checkpoint_prepare_on_startup weight_version file_storage_path
        enable_cache_report stream_* batch_notify_size incremental_streaming_output sleep_on_idle
        log_level_http log_requests* uvicorn_* crash_dump_folder enable_metrics* enable_mfu_metrics
        extra_metric_labels bucket_* prompt_tokens_buckets generation_tokens_buckets export_metrics_*
        enable_trace trace_modules otlp_* delete_ckpt_after_loading debug_tensor_dump_input_file
        engine_info_bootstrap_port remote_instance_weight_loader_start_seed_via_transfer_engine
    """,
}
_ONE_ONLY = {
    "a worker is one scheduler on one node": "nnodes dp_size attn_dp_size moe_dp_size",
    "a handoff is between tensor-parallel ranks that each hold every token": "pp_size dcp_size attn_cp_size",
    "less accepts tokens that the model would not give": """
        speculative_accept_threshold_single speculative_accept_threshold_acc
    """,
}
_REFUSED_VALUES = {
    "weight_cache_mode": {"daemon": "only SGLang's own server starts that daemon"},
}
_SIMULATING = "SGLANG_SIMULATE_"
ALIKE_IN_BOTH_POOLS = (
    "tp_size",
    "page_size",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "quantization_param_path",
    "json_model_override_args",
    "training_free_loop",
    "enable_page_major_kv_layout",
    "enable_fp4_indexer",
    "enable_deepseek_v4_fp4_indexer",
    "speculative_algorithm",
    "speculative_draft_model_path",
    "speculative_draft_model_revision",
    "speculative_draft_model_quantization",
    "speculative_draft_kv_cache_dtype",
    "speculative_eagle_topk",
    "enable_deterministic_inference",
    "disaggregation_max_top_logprobs_num",
)
"""They shape the pages. A decode worker with other pages than every prefill worker could serve nothing."""


def by_field(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Under the names of `ServerArgs`' fields, whichever way its command line spells them."""
    spelled = {name.lstrip("-").replace("-", "_"): value for name, value in (options or {}).items()}
    return {_ALIASES.get(name, name): value for name, value in spelled.items() if value is not None}


def check_options(options: Mapping[str, Any]) -> None:
    """Refuse what cannot work, or would have no effect."""
    if type(size := options.get("tp_size", 1)) is not int or size < 1:
        raise UnsupportedError(f"SGLang's option tp_size is {size!r}; give a whole number from 1")
    for name, value in options.items():
        if name in _BATONS_OWN:
            raise UnsupportedError(f"SGLang's option {name} is Baton's setting {_BATONS_OWN[name]}; set that")
        if value is not False and (reason := _reason(_REFUSED, name)):
            raise UnsupportedError(f"SGLang's option {name} is refused, since {reason}; remove it")
        if value != 1 and (reason := _reason(_ONE_ONLY, name)):
            raise UnsupportedError(f"SGLang's option {name} must be 1, since {reason}; remove it")
        if reason := _REFUSED_VALUES.get(name, {}).get(str(value)):
            raise UnsupportedError(f"SGLang's option {name} cannot be {value}, since {reason}; remove it")


def check_environment(environment: Mapping[str, str]) -> None:
    if names := sorted(name for name, value in environment.items() if name.startswith(_SIMULATING) and value):
        raise UnsupportedError(
            f"{_SIMULATING}* variables are for benchmarks and give wrong answers; unset {', '.join(names)}"
        )


def _reason(table: Mapping[str, str], name: str) -> str | None:
    found = (reason for reason, names in table.items() if any(fnmatchcase(name, n) for n in names.split()))
    return next(found, None)


def worker_ranks(options: Mapping[str, Any]) -> int:
    size: int = options.get("tp_size", 1)
    return size


def version_warning(version: str) -> str | None:
    if ".".join(version.split(".")[:2]) in SUPPORTED_VERSIONS:
        return None
    return f"SGLang {version} is untested with Baton, which supports {' and '.join(SUPPORTED_VERSIONS)}"
