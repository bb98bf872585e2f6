{{- $ingress := .Values.ingress }}
{{- if $ingress.host -}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "baton.metadata" . | nindent 2 }}
  {{- with $ingress.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - hosts: [{{ quote $ingress.host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          {{- /* Every route but /metrics, which needs no key. An Ingress has no way to leave a path out. */}}
          {{- $types := dict "/" "Exact" }}
          {{- range list "v1" "beta" "anthropic" "chat" "completions" "responses" "models" "tokenize" "detokenize" "health" "status" "admin" }}
          {{- $_ := set $types (print "/" .) "Prefix" }}
          {{- end }}
          {{- /* Some controllers refuse a dot in a path of the other types. */}}
          {{- $_ := set $types "/openapi.json" "ImplementationSpecific" }}
          {{- range $path, $type := $types }}
          - path: {{ $path }}
            pathType: {{ $type }}
            backend:
              service:
                name: {{ $.Release.Name }}-serve-svc
                port: {name: serve}
          {{- end }}
{{- end }}
