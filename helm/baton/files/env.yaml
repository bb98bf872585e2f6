# Every pod's variables, unless the value `env` overrides them.
# orchestrator/cluster/environment.py gives the reasons for Ray's.
HF_HOME: /models/huggingface
RAY_ROTATION_BACKUP_COUNT: "3"
RAY_ROTATION_MAX_BYTES: "52428800"
RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.25"
RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
# By default, three failed starts, as while the hub is down, end an install for good.
RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT: "1000000"
RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "30000"
RAY_SERVE_SLOW_STARTUP_WARNING_S: "1800"
RAY_USAGE_STATS_ENABLED: "0"
RAY_enable_worker_prestart: "0"
RAY_prestart_worker_first_driver: "0"
RAY_worker_niceness: "0"
VLLM_CACHE_ROOT: /models/kernels
VLLM_NO_USAGE_STATS: "1"
