# A trial without GPUs: a small model on four pods, with under 5 cores and 18 GiB in all.
gpusPerWorker: 0
sharedMemoryGi: 1
drainSeconds: 60
settings:
  # Separate pods without RDMA. Saying so keeps the alert for a fall back to TCP quiet.
  transport: grpc
prefill: {cpus: 1, memoryGi: 4}
decode: {cpus: 1, memoryGi: 4}
router: {replicas: 1, cpus: 1, memoryGi: 5}
head: {cpus: 1, memoryGi: 4}
