{{- if .Values.disruptionBudget.enabled }}
{{- range include "baton.groups" . | fromJsonArray }}
{{- /* A budget for a lone pod would block its node's drain for good. */}}
{{- if gt (int .replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ .name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "baton.labels" $ | nindent 4 }}
spec:
  # Kubernetes cannot work out maxUnavailable for pods that a RayCluster owns.
  minAvailable: {{ sub .replicas 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "baton.labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ .name }}
{{- end }}
{{- end }}
{{- end }}
