# DeepSeek-V4-Flash on several nodes with RDMA, four GPUs a worker. This has never run on a GPU.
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
prefill: {replicas: 2, maxReplicas: 8, cpus: 16, memoryGi: 192}
decode: {replicas: 2, maxReplicas: 8, cpus: 16, memoryGi: 192}
router: {replicas: 3, maxReplicas: 8}
drainSeconds: 900

rdma:
  # The name that your device plugin gives.
  resource: rdma/ib

# Workers use every RDMA port that is up. To keep to some, set UCX_NET_DEVICES, as in mlx5_0:1,mlx5_1:1.
# On RoCE, set UCX_IB_GID_INDEX to the index of the RoCE v2 entry that `show_gids` lists.
env: {}

# Make this claim first, ReadWriteMany, with room for the weights.
modelCache:
  persistentVolumeClaim: {claimName: baton-models}
