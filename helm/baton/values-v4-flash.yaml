# DeepSeek-V4-Flash on one node of eight PCIe GPUs (RTX PRO 6000 Blackwell) without RDMA: four prefill and
# four decode. The settings are those of configs/v4-flash-4p4d.yaml. This has never run on a GPU.
settings:
  model: nvidia/DeepSeek-V4-Flash-NVFP4
  served_model_name: deepseek-v4-flash
  profile: v4
  engine: vllm
  max_length: 393216
  vllm_options:
    enable_expert_parallel: true
    kv_cache_dtype: fp8
    block_size: 256
    gpu_memory_utilization: 0.9
  prefill_vllm_options: {max_num_batched_tokens: 8192, max_num_seqs: 16}
  decode_vllm_options: {max_num_batched_tokens: 2048, max_num_seqs: 256}

gpusPerWorker: 4
# Workers in one pod share its namespaces, so NIXL copies from GPU to GPU. Between pods it would be TCP.
singlePod: true
prefill: {replicas: 1, maxReplicas: 1, cpus: 16, memoryGi: 192}
decode: {replicas: 1, maxReplicas: 1, cpus: 16, memoryGi: 192}
drainSeconds: 900
# There are no spare GPUs for a second cluster.
upgradeStrategy: Replace

# Make this claim first, with room for the weights. The routers mount it too, for the tokenizer,
# so ReadWriteOnce does only if they run on the same node. Otherwise use ReadWriteMany.
modelCache:
  persistentVolumeClaim: {claimName: baton-models}
