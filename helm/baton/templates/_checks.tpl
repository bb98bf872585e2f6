{{/* What values.schema.json cannot say. */}}
{{- define "baton.checks" -}}
{{- $values := .Values }}
{{- $pools := include "baton.gpus" . | fromJson }}
{{- $engine := $values.settings.engine | default "torch" }}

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
{{- if and (gt $gpus 1) (eq $engine "torch") }}
{{- fail "the torch engine uses one GPU a worker; set gpusPerWorker to 1, or settings.engine to vllm or sglang" }}
{{- end }}
{{- if ne (eq $gpus 0) (eq (int $pools.decode) 0) }}
{{- fail "gpusPerWorker is 0 for one pool only, but pages cannot pass between CPUs and GPUs; put both on one kind" }}
{{- end }}
{{- if and $values.settings.deterministic (ne $gpus (int $pools.decode)) }}
{{- fail "settings.deterministic needs the same gpusPerWorker in both pools, since unequal sizes round differently" }}
{{- end }}
{{- end }}
{{- if eq $engine "vllm" }}
{{- include "baton.vllmChecks" . }}
{{- else if eq $engine "sglang" }}
{{- include "baton.sglangChecks" . }}
{{- end }}
{{- if and (eq (int $pools.decode) 0) (eq (toString $values.settings.device) "cuda") }}
{{- fail "settings.device is cuda, but gpusPerWorker is 0" }}
{{- end }}

{{- range $other := without (list "vllm" "sglang") $engine }}
{{- range list "" "prefill_" "decode_" }}
{{- if get $values.settings (print . $other "_options") }}
{{- fail (printf "settings.%s%s_options is set, but settings.engine is not %s" . $other $other) }}
{{- end }}
{{- end }}
{{- end }}

{{- if $values.settings.speculate }}
{{- if ne $engine "torch" }}
{{- fail "settings.speculate is for the torch engine; remove it. vLLM takes speculative_config in settings.vllm_options, and SGLang speculative_algorithm in settings.sglang_options" }}
{{- else if eq (toString $values.settings.deterministic) "false" }}
{{- fail "settings.speculate needs deterministic mode, or drafts would change answers; drop one" }}
{{- end }}
{{- end }}

{{- if $values.singlePod }}
{{- range $map, $plural := dict "nodeSelector" "nodeSelectors" "podAnnotations" "podAnnotations" }}
{{- range $key, $value := get $values.prefill $map | default dict }}
{{- if ne (get (get $values.decode $map | default dict) $key | default $value) $value }}
{{- fail (printf "singlePod puts both pools in one pod, but their %s differ in %s" $plural $key) }}
{{- end }}
{{- end }}
{{- end }}
{{- range list "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
{{- if gt (list (get $values.prefill .) (get $values.decode .) | compact | uniq | len) 1 }}
{{- fail (printf "singlePod puts both pools in one pod, but prefill.%s and decode.%s differ" . .) }}
{{- end }}
{{- end }}
{{- end }}

{{- if and (or $values.diskCache $values.settings.disk_cache_dir) (kindIs "invalid" $values.settings.disk_cache_gib) }}
{{- fail "the disk cache needs a size; set settings.disk_cache_gib" }}
{{- end }}
{{- with include "baton.diskCacheDir" . }}
{{- if or (not (isAbs .)) (has (clean .) (list "/" "/models" "/dev/shm")) }}
{{- fail "settings.disk_cache_dir is where the volume diskCache is mounted; give an absolute path of its own, or leave it out" }}
{{- end }}
{{- end }}
{{- range $key := list "host_cache_gib" "disk_cache_gib" }}
{{- with get $values.settings $key }}
{{- if eq $engine "sglang" }}
{{- fail (printf "SGLang cannot resume a prompt from the cache tiers; remove settings.%s, or use the engine vllm or torch" $key) }}
{{- else if lt (float64 .) 0.0001 }}
{{- fail (printf "settings.%s is too small; give at least 0.0001, or 0 to turn it off" $key) }}
{{- end }}
{{- end }}
{{- end }}
{{- range $role, $_ := $pools }}
{{- $memory := (get $values $role).memoryGi }}
{{- if ge (addf ($values.settings.host_cache_gib | default 0) $values.sharedMemoryGi) (float64 $memory) }}
{{- fail (printf "settings.host_cache_gib and sharedMemoryGi count toward %s.memoryGi, which is %d; lower those or raise this" $role (int $memory)) }}
{{- end }}
{{- end }}

{{- with $values.settings.planner_gpus }}
{{- $least := 0 }}
{{- range $pools }}
{{- $least = add $least (max 1 .) }}
{{- end }}
{{- if lt (int .) (int $least) }}
{{- fail (printf "settings.planner_gpus is %d, but one worker in each pool takes %d" (int .) $least) }}
{{- end }}
{{- end }}

{{- range $values.settings.cors_origins | default "" | join "," | splitList "," }}
{{- if not (regexMatch `^(\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?/?)?$` (trim . | lower)) }}
{{- fail (printf "%q in settings.cors_origins is not an origin; write each with no path or wildcard, such as https://chat.example.com" .) }}
{{- end }}
{{- end }}

{{- if and $values.settings.revision (regexMatch "^[/.~]" (toString $values.settings.model)) }}
{{- fail "settings.model is a folder, which has no revisions; remove settings.revision" }}
{{- end }}

{{- if and $values.monitoring.alerts (not $values.monitoring.podMonitor) }}
{{- fail "monitoring.alerts reads the job that monitoring.podMonitor scrapes; turn both on" }}
{{- end }}
{{- end }}
