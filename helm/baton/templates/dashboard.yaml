{{- if .Values.monitoring.dashboard -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "baton.labels" . | nindent 4 }}
    # The label that Grafana's sidecar looks for.
    grafana_dashboard: "1"
data:
  baton.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
