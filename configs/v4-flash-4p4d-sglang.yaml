# DeepSeek-V4-Flash in NVFP4 on one node of eight RTX PRO 6000 Blackwell cards: four prefill, four decode.
# Its options are checked against SGLang's source, but it has never run on a GPU. See docs/use/sglang.md.
model: nvidia/DeepSeek-V4-Flash-NVFP4
served_model_name: deepseek-v4-flash
# April's release. For the 0731 one, write v4-0731.
profile: v4
engine: sglang
prefill: 1
decode: 1
# The least that the highest reasoning effort needs. The model's own context is 1,048,576.
max_length: 393216
drain_seconds: 120

sglang_options:
  tp_size: 4
  # For this checkpoint SGLang picks flashinfer_trtllm_routed, whose kernels these cards cannot run.
  moe_runner_backend: flashinfer_cutlass
  kv_cache_dtype: fp8_e4m3
  # Leaves room on each card for NIXL's buffers and the digests.
  mem_fraction_static: 0.85
  # To draft with the 0731 release's own layers, add this. Both pools need it.
  # speculative_algorithm: DSPARK
prefill_sglang_options:
  chunked_prefill_size: 8192
  max_running_requests: 16
decode_sglang_options:
  max_running_requests: 256
