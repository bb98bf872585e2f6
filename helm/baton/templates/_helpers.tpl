{{/* Not app.kubernetes.io/name, by which KubeRay's own Services select the head. */}}
{{- define "baton.labels" -}}
app.kubernetes.io/part-of: baton
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "baton.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "baton.labels" . | nindent 2 }}
{{- end }}

{{- define "baton.monitoringMetadata" -}}
{{ include "baton.metadata" . }}
  {{- with .Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* The `job` label of this release's metrics. */}}
{{- define "baton.job" -}}
{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}

{{- define "baton.secret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-keys" .Release.Name) }}
{{- end }}

{{- define "baton.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion (.Values.settings.engine | default "torch")) }}
{{- end }}

{{- define "baton.readOnlyModels" -}}
{{- range .Values.modelCache }}{{ if or .readOnly .reference }}true{{ end }}{{ end }}
{{- end }}

{{/* Where workers mount the disk cache's volume. Empty while that cache is off. */}}
{{- define "baton.diskCacheDir" -}}
{{- if .Values.settings.disk_cache_gib }}{{ .Values.settings.disk_cache_dir | default "/cache" }}{{ end }}
{{- end }}

{{/* The GPUs of a worker, as JSON, for each pool that has workers. */}}
{{- define "baton.gpus" -}}
{{- $gpus := dict }}
{{- range $role := list "prefill" "decode" }}
{{- $pool := get $.Values $role }}
{{- if $pool.replicas }}
{{- $_ := set $gpus $role (kindIs "invalid" $pool.gpusPerWorker | ternary $.Values.gpusPerWorker $pool.gpusPerWorker) }}
{{- end }}
{{- end }}
{{- toJson $gpus }}
{{- end }}

{{/* The GPUs of a prefill worker, also of one that is only added later. */}}
{{- define "baton.prefillGpus" -}}
{{ kindIs "invalid" .Values.prefill.gpusPerWorker | ternary .Values.gpusPerWorker .Values.prefill.gpusPerWorker | int }}
{{- end }}

{{/* The settings that running replicas take, as JSON. */}}
{{- define "baton.liveSettings" -}}
{{- $live := dict }}
{{- range .Files.Get "files/live_settings.json" | fromJsonArray }}
{{- if not (kindIs "invalid" (index $.Values.settings .)) }}
{{- $_ := set $live . (index $.Values.settings .) }}
{{- end }}
{{- end }}
{{- toJson $live }}
{{- end }}

{{/*
The application's args. A change in them restarts every replica, so the sizes of the pools and the live
settings are not among them.
*/}}
{{- define "baton.args" -}}
{{- $args := deepCopy .Values.settings }}
{{- range .Files.Get "files/live_settings.json" | fromJsonArray }}
{{- $_ := unset $args . }}
{{- end }}
{{- $gpus := include "baton.gpus" . | fromJson }}
{{- $_ := mergeOverwrite $args (dict "host" "0.0.0.0" "port" 8000 "slots" true) }}
{{- $_ = set $args "prefill" (min 1 (int .Values.prefill.replicas)) }}
{{- $_ = set $args "drain_seconds" (int .Values.drainSeconds) }}
{{- /* Not auto: a worker that cannot see its GPU must fail, not crawl. */}}
{{- $_ = set $args "device" ($args.device | default (ternary "cuda" "cpu" (gt (int $gpus.decode) 0))) }}
{{- /* The application is built before any worker's pod exists, so it cannot count their cores. */}}
{{- $_ = set $args "threads" ($args.threads | default (min (int .Values.prefill.cpus) (int .Values.decode.cpus))) }}
{{- if and .Values.prefill.maxReplicas (not .Values.singlePod) }}
{{- $_ = set $gpus "prefill" (include "baton.prefillGpus" .) }}
{{- end }}
{{- range $role, $count := $gpus }}
{{- $_ = set $args (print $role "_gpus_per_worker") (int $count) }}
{{- end }}
{{- with include "baton.diskCacheDir" . }}
{{- $_ = set $args "disk_cache_dir" . }}
{{- end }}
{{- if .Values.auth.keysSecret }}
{{- $_ = set $args "keys_file" "/etc/baton/keys/keys.yaml" }}
{{- end }}
{{- if .Values.auth.tlsSecret }}
{{- $_ = set $args "tls_dir" "/etc/baton/tls" }}
{{- end }}
{{- toJson $args }}
{{- end }}

{{/*
The worker groups, as JSON. `slots` is how many replicas of each role a pod may hold, `workers` how many
workers it has room for, and `gpus` what those take together.
*/}}
{{- define "baton.groups" -}}
{{- $prefill := .Values.prefill }}
{{- $decode := .Values.decode }}
{{- $gpus := include "baton.gpus" . | fromJson }}
{{- $groups := list (merge (dict "name" "router" "workers" 0 "gpus" 0 "slots" (dict "baton-router" 1)) .Values.router) }}
{{- if .Values.singlePod }}
{{- $group := dict "name" "workers" "replicas" 1 "minReplicas" 1 "maxReplicas" 1 }}
{{- $_ := set $group "workers" (add $prefill.replicas $decode.replicas) }}
{{- $_ = set $group "gpus" (add (mul $prefill.replicas (int $gpus.prefill)) (mul $decode.replicas $gpus.decode)) }}
{{- $_ = set $group "slots" (dict "baton-prefill" (int $prefill.maxReplicas) "baton-decode" (int $decode.maxReplicas)) }}
{{- range list "cpus" "memoryGi" }}
{{- $_ = set $group . (add (mul $prefill.replicas (get $prefill .)) (mul $decode.replicas (get $decode .))) }}
{{- end }}
{{- $_ = set $group "nodeSelector" (merge dict $prefill.nodeSelector $decode.nodeSelector) }}
{{- $_ = set $group "tolerations" (concat $prefill.tolerations $decode.tolerations | uniq) }}
{{- $_ = set $group "topologySpreadConstraints" (concat ($prefill.topologySpreadConstraints | default list) ($decode.topologySpreadConstraints | default list) | uniq) }}
{{- $_ = set $group "podAnnotations" (merge dict ($prefill.podAnnotations | default dict) ($decode.podAnnotations | default dict)) }}
{{- range list "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
{{- $_ = set $group . (get $prefill . | default (get $decode .)) }}
{{- end }}
{{- $groups = append $groups $group }}
{{- else }}
{{- $_ := set $gpus "prefill" (include "baton.prefillGpus" . | int) }}
{{- range $role := list "prefill" "decode" }}
{{- $pool := get $.Values $role }}
{{- if $pool.maxReplicas }}
{{- $groups = append $groups (merge (dict "name" $role "workers" 1 "gpus" (get $gpus $role) "slots" (dict (print "baton-" $role) 1)) $pool) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $groups }}
{{- end }}
