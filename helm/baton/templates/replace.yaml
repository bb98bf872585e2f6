{{- /* KubeRay keeps the old cluster until the new one serves. Without spare GPUs, this Job ends the old one. */}}
{{- define "baton.replacePod" -}}
metadata:
  labels:
    {{- include "baton.labels" . | nindent 4 }}
    app.kubernetes.io/component: replace
spec:
  restartPolicy: Never
  enableServiceLinks: false
  serviceAccountName: {{ .Release.Name }}-replace
  {{- with .Values.podSecurityContext }}
  securityContext: {{ toJson . }}
  {{- end }}
  {{- with .Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  nodeSelector: {{ toJson .Values.head.nodeSelector }}
  tolerations: {{ toJson .Values.head.tolerations }}
  containers:
    - name: replace
      # The new image, so that one that cannot be pulled leaves the old cluster serving.
      image: {{ include "baton.image" . | quote }}
      command:
        - python3
        - -m
        - orchestrator.cluster.replace
        - {{ .Release.Namespace | quote }}
        - {{ .Release.Name | quote }}
        - {{ include "baton.checksum" . | quote }}
      env:
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
        - name: RAY_AUTH_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ include "baton.secret" . | quote }}, key: auth_token}
      resources:
        limits: {cpu: 200m, memory: 128Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
{{- end }}

{{- define "baton.replaceMetadata" -}}
name: {{ .Release.Name }}-replace
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "baton.labels" . | nindent 2 }}
{{- end }}

{{- if eq (toString .Values.upgradeStrategy) "Replace" }}
{{- $pod := include "baton.replacePod" . }}
# Not a hook, for which Helm would wait through the drain and time out. Its name is new with each new cluster.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-replace-{{ sha256sum $pod | trunc 7 }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "baton.labels" . | nindent 4 }}
spec:
  template:
    {{- $pod | nindent 4 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "baton.replaceMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "baton.replaceMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [ray.io], resources: [rayservices], resourceNames: [{{ quote .Release.Name }}], verbs: [get]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "baton.replaceMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-replace}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-replace, namespace: {{ quote .Release.Namespace }} }
{{- end }}
