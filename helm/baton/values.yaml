# docs/operate/kubernetes.md explains each value.

image:
  # Your own build of the repository's Dockerfile.
  repository: baton
  # By default, the chart's appVersion and the engine, such as 0.2.0-torch.
  tag: ""
  pullSecrets: []

# The keys of `baton serve --config`, but for those that the values below decide.
settings:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  engine: torch

# Whole GPUs. More than 1 is tensor parallelism, on vLLM or SGLang; 0 runs on CPUs.
# prefill.gpusPerWorker and decode.gpusPerWorker change it for one pool.
gpusPerWorker: 1
# No pod may ask for more.
gpusPerNode: 8
# Both pools in one pod, where they copy pages directly. Otherwise each worker has a pod.
singlePod: false

# `replicas` is a pool's size at the start. Ray's autoscaler adds and removes pods as the pool is scaled,
# from `minReplicas` to `maxReplicas`. The other figures are for one replica.
prefill:
  replicas: 1
  minReplicas: 0
  maxReplicas: 4
  cpus: 4
  memoryGi: 32
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  podAnnotations: {}
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: ""
decode:
  replicas: 1
  minReplicas: 0
  maxReplicas: 4
  cpus: 4
  memoryGi: 32
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  podAnnotations: {}
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: ""
router:
  replicas: 2
  minReplicas: 0
  maxReplicas: 4
  cpus: 2
  memoryGi: 5
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  podAnnotations: {}
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: ""
head:
  cpus: 2
  memoryGi: 8
  nodeSelector: {}
  tolerations: []

# A worker's /dev/shm. What it uses counts toward its memory.
sharedMemoryGi: 16
# How long a stopping router or worker may finish its streams.
drainSeconds: 300
# NewCluster starts the new pods beside the old ones, and so needs a second set of GPUs.
# Replace drains and deletes the old ones, and serves nothing until the new ones are ready.
upgradeStrategy: NewCluster

rdma:
  # The device plugin's resource, such as rdma/ib. Each worker asks for one.
  resource: ""
  # Multus networks to attach, if the devices need any.
  networks: ""

# A volume source, such as {persistentVolumeClaim: {claimName: models}}, mounted at /models.
# It keeps the weights and the compiled kernels. Pods on several nodes need ReadWriteMany.
# By default each pod downloads for itself.
modelCache: {}

# The workers' volume for settings.disk_cache_gib, such as {hostPath: {path: /mnt/nvme/baton}}.
# By default each pod has an empty folder, which goes with the pod.
diskCache: {}

# Variables for every pod, such as UCX_NET_DEVICES.
env: {}
# A Secret whose keys become variables too, such as HF_TOKEN.
envSecret: ""

auth:
  # A Secret with api_keys, admin_key, cluster_token and auth_token. By default the chart makes one.
  existingSecret: ""
  # A Secret with keys.yaml, a file of named keys and their limits. The routers follow its changes.
  keysSecret: ""
  # A Secret with tls.crt, tls.key and ca.crt, for TLS between routers and workers.
  tlsSecret: ""

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

service:
  type: ClusterIP
  annotations: {}

ingress:
  # Setting a host makes an Ingress.
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: true
  # The peers that may call the API, Prometheus among them. By default, any.
  clients: []

disruptionBudget:
  enabled: true

redis:
  # HOST:PORT. With it, the pools go on serving while the head is replaced.
  address: ""
  # A Secret with the key `password`.
  passwordSecret: ""

monitoring:
  # The first two need the Prometheus Operator's resource types.
  podMonitor: false
  alerts: false
  dashboard: false
  # Whatever your Prometheus selects these by.
  labels: {}
