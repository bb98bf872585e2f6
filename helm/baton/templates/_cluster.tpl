{{/*
The RayCluster's spec. The operator writes the RayService back once, to add its finalizer. If that changes the
worker groups at all, it owns them, and `helm upgrade` fails on the conflict. So they are rendered as Go would
write them: with `scaleStrategy`, without empty fields, and with each quantity in its shortest form.
*/}}
{{- define "baton.cluster" -}}
rayVersion: "2.61.0"
authOptions:
  mode: token
  secretName: {{ include "baton.secret" . | quote }}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  securityContext:
    allowPrivilegeEscalation: false
    capabilities:
      drop: [ALL]
{{- if .Values.redis.address }}
gcsFaultToleranceOptions:
  redisAddress: {{ .Values.redis.address | quote }}
  {{- with .Values.redis.passwordSecret }}
  redisPassword:
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: password}
  {{- end }}
{{- end }}
headGroupSpec:
  {{- include "baton.node" (dict "root" . "group" (merge (dict "name" "head" "workers" 0) .Values.head)) | nindent 2 }}
workerGroupSpecs:
  {{- range include "baton.groups" . | fromJsonArray }}
  - groupName: {{ .name }}
    replicas: {{ max .replicas .minReplicas }}
    minReplicas: {{ int .minReplicas }}
    maxReplicas: {{ int .maxReplicas }}
    scaleStrategy: {}
    {{- include "baton.node" (dict "root" $ "group" .) | nindent 4 }}
  {{- end }}
{{- end }}

{{/*
Of all that needs a new cluster, which is all but the groups' sizes. The head's pod carries it, since KubeRay's
own comparison leaves out tolerations.
*/}}
{{- define "baton.checksum" -}}
{{- $cluster := include "baton.cluster" . | fromYaml }}
{{- range $cluster.workerGroupSpecs }}
{{- $_ := unset . "replicas" }}
{{- end }}
{{- toJson $cluster | sha256sum }}
{{- end }}

{{/* A part of a pod's spec as JSON, without the empty fields that Go leaves out. */}}
{{- define "baton.pruned" -}}
{{- $copy := deepCopy . }}
{{- include "baton.prune" $copy }}
{{- toJson $copy }}
{{- end }}

{{- define "baton.prune" -}}
{{- if kindIs "slice" . }}
{{- range . }}
{{- include "baton.prune" . }}
{{- end }}
{{- else if kindIs "map" . }}
{{- $parent := . }}
{{- range $key, $value := . }}
{{- /* In a map of texts, and as a storage class, an empty text means something. */}}
{{- $texts := has $key (list "matchLabels" "labels" "annotations" "volumeAttributes" "options") }}
{{- $blank := and (has (toJson $value) (list "\"\"" "[]" "null")) (ne $key "storageClassName") }}
{{- if or $blank (and (or $texts (eq $key "readOnly")) (not $value)) }}
{{- $_ := unset $parent $key }}
{{- else if not $texts }}
{{- include "baton.prune" $value }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "baton.gibibytes" -}}
{{- if mod . 1024 }}{{ int . }}Gi{{ else }}{{ div . 1024 }}Ti{{ end }}
{{- end }}
