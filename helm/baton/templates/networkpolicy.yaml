{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "baton.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # gRPC, NIXL and Ray listen on ports that the kernel picks, so they are open by peer, not by number.
    - from:
        - podSelector:
            matchLabels:
              {{- include "baton.labels" . | nindent 14 }}
    - ports:
        - port: 8000
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
    # KubeRay deploys and watches the application through the dashboard, with Ray's token.
    - ports:
        - port: 8265
      from:
        - namespaceSelector: {}
          podSelector:
            matchLabels:
              app.kubernetes.io/component: kuberay-operator
{{- end }}
