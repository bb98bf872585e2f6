{{/* What values.schema.json cannot say. */}}
{{- define "baton.checks" -}}
{{- $values := .Values }}
{{- $gpus := int $values.gpusPerWorker }}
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
{{- if gt (mul .workers $gpus) (int $values.gpusPerNode) }}
{{- fail (printf "a pod of the group %s needs %d GPUs (%d x gpusPerWorker), but gpusPerNode is %d" .name (mul .workers $gpus) (int .workers) (int $values.gpusPerNode)) }}
{{- end }}
{{- end }}

{{- if and (gt $gpus 1) (not $vllm) }}
{{- fail "the torch engine uses one GPU a worker; set gpusPerWorker to 1, or settings.engine to vllm" }}
{{- end }}
{{- if and $vllm $values.settings.cache_tokens }}
{{- fail "settings.cache_tokens is for the torch engine; set kv_cache_memory_bytes in settings.vllm_options instead" }}
{{- end }}
{{- if and (eq $gpus 0) (eq (toString $values.settings.device) "cuda") }}
{{- fail "settings.device is cuda, but gpusPerWorker is 0" }}
{{- end }}

{{- range $key := list "vllm_options" "prefill_vllm_options" "decode_vllm_options" }}
{{- if and (get $values.settings $key) (not $vllm) }}
{{- fail (printf "settings.%s is set, but settings.engine is not vllm" $key) }}
{{- end }}
{{- range $name, $size := get $values.settings $key | default dict }}
{{- if and (eq (replace "-" "_" $name) "tensor_parallel_size") (ne (int $size) (int (max 1 $gpus))) }}
{{- fail (printf "settings.%s.%s is %v, but gpusPerWorker is %d; both pools need that one size, so remove the option" $key $name $size $gpus) }}
{{- end }}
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
