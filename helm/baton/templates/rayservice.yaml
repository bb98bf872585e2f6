{{- include "baton.checks" . -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  {{- include "baton.metadata" . | nindent 2 }}
spec:
  serveConfigV2: |
    # The routers listen for themselves.
    proxy_location: Disabled
    applications:
      - name: {{ .Values.settings.name | default "baton" | quote }}
        import_path: orchestrator.cluster.application:build
        route_prefix: null
        external_scaler_enabled: true
        args: {{ include "baton.args" . }}
        deployments:
          - name: router
            num_replicas: {{ int .Values.router.replicas }}
            user_config: {{ include "baton.liveSettings" . }}
          {{- range $role := list "prefill" "decode" }}
          {{- with (get $.Values $role).replicas }}
          - {name: {{ $role }}, num_replicas: {{ int . }}}
          {{- end }}
          {{- end }}
  # After an upgrade, the old cluster's streams have this long to end.
  rayClusterDeletionDelaySeconds: {{ int .Values.drainSeconds }}
  excludeHeadPodFromServeSvc: true
  serveService:
    metadata:
      name: {{ .Release.Name }}-serve-svc
      {{- with .Values.service.annotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      type: {{ .Values.service.type }}
      # KubeRay selects every worker group's pods. Only the routers' have a port of this name.
      ports:
        - {name: serve, port: 8000, targetPort: serve}
  {{- $cluster := include "baton.cluster" . | fromYaml }}
  {{- $_ := set $cluster.headGroupSpec.template.metadata.annotations "checksum/cluster" (include "baton.checksum" .) }}
  rayClusterConfig:
    {{- toYaml $cluster | nindent 4 }}
