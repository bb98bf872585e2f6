{{/* What values.schema.json cannot say. */}}
{{- define "baton.checks" -}}
{{- $values := .Values }}
{{- $pools := include "baton.gpus" . | fromJson }}
{{- $vllm := eq (toString $values.settings.engine) "vllm" }}

{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,45}[a-z0-9])?$" .Release.Name) }}
{{- fail (printf "KubeRay refuses the name %q; use up to 47 lower-case letters, digits and hyphens, with a letter first" .Release.Name) }}
{{- end }}

{{- range $role := list "router" "prefill" "decode" }}
{{- $pool := get $values $role }}
{{- range list "minReplicas" "replicas" }}
{{- if gt (int (get $pool .)) (int $pool.maxReplicas) }}
{{- fail (printf "%s.%s is %d, above %s.maxReplicas, which is %d" $role . (int (get $pool .)) $role (int $pool.maxReplicas)) }}
{{- end }}
{{- end }}
{{- if and (ne $role "router") (ge (int $values.sharedMemoryGi) (int $pool.memoryGi)) }}
{{- fail (printf "sharedMemoryGi is %d and counts toward %s.memoryGi, which is %d; lower the one or raise the other" (int $values.sharedMemoryGi) $role (int $pool.memoryGi)) }}
{{- end }}
{{- end }}

{{- range include "baton.groups" . | fromJsonArray }}
{{- if gt (int .gpus) (int $values.gpusPerNode) }}
{{- fail (printf "a pod of the group %s needs %d GPUs, the gpusPerWorker of its workers, but gpusPerNode is %d" .name (int .gpus) (int $values.gpusPerNode)) }}
{{- end }}
{{- end }}

{{- range $role, $count := $pools }}
{{- $gpus := int $count }}
{{- if and (gt $gpus 1) (not $vllm) }}
{{- fail "the torch engine uses one GPU a worker; set gpusPerWorker to 1, or settings.engine to vllm" }}
{{- end }}
{{- if ne (eq $gpus 0) (eq (int $pools.decode) 0) }}
{{- fail "gpusPerWorker is 0 for one pool only, but pages cannot pass between CPUs and GPUs; put both on one kind" }}
{{- end }}
{{- if and $values.settings.deterministic (ne $gpus (int $pools.decode)) }}
{{- fail "settings.deterministic needs the same gpusPerWorker in both pools, since unequal sizes round differently" }}
{{- end }}
{{- range $key := list "vllm_options" (print $role "_vllm_options") }}
{{- range $name, $size := get $values.settings $key | default dict }}
{{- if and (eq (replace "-" "_" $name) "tensor_parallel_size") (ne (int $size) (int (max 1 $gpus))) }}
{{- fail (printf "settings.%s.%s is %v, but gpusPerWorker is %d for %s; remove the option, and set %s.gpusPerWorker" $key $name $size $gpus $role $role) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if and $vllm $values.settings.cache_tokens }}
{{- fail "settings.cache_tokens is for the torch engine; set kv_cache_memory_bytes in settings.vllm_options instead" }}
{{- end }}
{{- if and (eq (int $pools.decode) 0) (eq (toString $values.settings.device) "cuda") }}
{{- fail "settings.device is cuda, but gpusPerWorker is 0" }}
{{- end }}

{{- range $key := list "vllm_options" "prefill_vllm_options" "decode_vllm_options" }}
{{- if and (get $values.settings $key) (not $vllm) }}
{{- fail (printf "settings.%s is set, but settings.engine is not vllm" $key) }}
{{- end }}
{{- end }}

{{- if $values.singlePod }}
{{- range $key, $value := $values.prefill.nodeSelector }}
{{- if ne (get $values.decode.nodeSelector $key | default $value) $value }}
{{- fail (printf "singlePod puts both pools on one node, but their nodeSelectors differ in %s" $key) }}
{{- end }}
{{- end }}
{{- end }}

{{- if and $values.monitoring.alerts (not $values.monitoring.podMonitor) }}
{{- fail "monitoring.alerts reads the job that monitoring.podMonitor scrapes; turn both on" }}
{{- end }}
{{- end }}
