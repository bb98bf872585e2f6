{{- if .Values.monitoring.alerts -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "baton.monitoringMetadata" . | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "job=\"baton\"" (printf "job=%q" (include "baton.job" .)) | nindent 2 }}
{{- end }}
