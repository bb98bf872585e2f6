{{- if .Values.monitoring.podMonitor -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "baton.monitoringMetadata" . | nindent 2 }}
spec:
  # Each worker's metrics are on exactly one router's page.
  selector:
    matchLabels:
      {{- include "baton.labels" . | nindent 6 }}
      app.kubernetes.io/component: router
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: 15s
      relabelings:
        - action: replace
          targetLabel: job
          replacement: {{ include "baton.job" . | quote }}
{{- end }}
