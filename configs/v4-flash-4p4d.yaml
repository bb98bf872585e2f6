# DeepSeek-V4-Flash in NVFP4 on one node of eight RTX PRO 6000 Blackwell cards: four prefill, four decode.
# Its options are checked against vLLM's source, but it has never run on a GPU. See docs/operate/deploy.md.
model: nvidia/DeepSeek-V4-Flash-NVFP4
served_model_name: deepseek-v4-flash
# April's release. For the 0731 one, write v4-0731.
profile: v4
engine: vllm
prefill: 1
decode: 1
# The least that the highest reasoning effort needs. The model's own context is 1,048,576.
max_length: 393216
drain_seconds: 120

vllm_options:
  tensor_parallel_size: 4
  enable_expert_parallel: true
  # These cards' sparse attention kernel takes only an FP8 cache.
  kv_cache_dtype: fp8
  block_size: 256
  # Leaves room on each card for NIXL's buffers and the digests.
  gpu_memory_utilization: 0.9
prefill_vllm_options:
  max_num_batched_tokens: 8192
  max_num_seqs: 16
decode_vllm_options:
  # Small steps, so that a prompt recomputed after a failed handoff holds up the others only briefly.
  max_num_batched_tokens: 2048
  max_num_seqs: 256
