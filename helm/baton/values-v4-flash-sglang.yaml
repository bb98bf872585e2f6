# DeepSeek-V4-Flash on SGLang, on one node of eight RTX PRO 6000 Blackwell cards without RDMA: four prefill and
# four decode. The settings are those of configs/v4-flash-4p4d-sglang.yaml. This has never run on a GPU.
settings:
  model: nvidia/DeepSeek-V4-Flash-NVFP4
  served_model_name: deepseek-v4-flash
  profile: v4
  engine: sglang
  max_length: 393216
  sglang_options:
    moe_runner_backend: flashinfer_cutlass
    kv_cache_dtype: fp8_e4m3
    mem_fraction_static: 0.85
  prefill_sglang_options: {chunked_prefill_size: 8192, max_running_requests: 16}
  decode_sglang_options: {max_running_requests: 256}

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
