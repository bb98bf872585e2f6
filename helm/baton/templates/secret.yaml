{{- if not .Values.auth.existingSecret }}
{{- $name := include "baton.secret" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "baton.labels" . | nindent 4 }}
data:
  {{- /* KubeRay reads Ray's token from auth_token. */}}
  {{- range list "api_keys" "admin_key" "cluster_token" "auth_token" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
