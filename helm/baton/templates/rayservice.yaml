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
          {{- range $role := list "router" "prefill" "decode" }}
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
  rayClusterConfig:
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
      {{- include "baton.node" (dict "root" . "group" (merge (dict "name" "head" "workers" 0) .Values.head)) | nindent 6 }}
    workerGroupSpecs:
      {{- range include "baton.groups" . | fromJsonArray }}
      - groupName: {{ .name }}
        replicas: {{ max .replicas .minReplicas }}
        minReplicas: {{ int .minReplicas }}
        maxReplicas: {{ int .maxReplicas }}
        {{- include "baton.node" (dict "root" $ "group" .) | nindent 8 }}
      {{- end }}
