# A trial without GPUs: a small model on four pods, with 4 cores and 14 GiB in all.
gpusPerWorker: 0
sharedMemoryGi: 1
drainSeconds: 60
prefill: {cpus: 1, memoryGi: 4}
decode: {cpus: 1, memoryGi: 4}
router: {replicas: 1, cpus: 1, memoryGi: 2}
head: {cpus: 1, memoryGi: 4}
