{{/* `rayStartParams` and `template` of one group. Takes (dict "root" $ "group" GROUP), as in baton.groups. */}}
{{- define "baton.node" -}}
{{- $values := .root.Values }}
{{- $group := .group }}
{{- $gpus := int $group.gpus }}
{{- $rdma := and $group.workers $values.rdma.resource }}
{{- $cacheDir := and $group.workers (include "baton.diskCacheDir" .root) }}
{{- $keysSecret := and (eq $group.name "router") $values.auth.keysSecret }}
{{- $head := eq $group.name "head" -}}
rayStartParams:
  num-cpus: {{ ternary 0 (int $group.cpus) $head | quote }}
  num-gpus: {{ $gpus | quote }}
  # Near Ray's minimum: nothing of Baton's passes through the object store.
  object-store-memory: "104857600"
  {{- with $group.slots }}
  resources: {{ toJson . | squote | quote }}
  {{- end }}
template:
  metadata:
    labels:
      {{- include "baton.labels" .root | nindent 6 }}
      app.kubernetes.io/component: {{ $group.name }}
    annotations:
      # KubeRay would apply new settings by restarting replicas in place, and would ignore new limits.
      # A change here makes it start a new cluster, and switch over once that is ready.
      checksum/settings: {{ list (include "baton.args" .root) $group.minReplicas $group.maxReplicas | toJson | sha256sum | quote }}
      {{- $annotations := deepCopy ($group.podAnnotations | default dict) }}
      {{- if and $group.workers $values.rdma.networks }}
      {{- $networks := list (get $annotations "k8s.v1.cni.cncf.io/networks") $values.rdma.networks | compact }}
      {{- $_ := set $annotations "k8s.v1.cni.cncf.io/networks" (join "," $networks) }}
      {{- end }}
      {{- range $name, $text := omit $annotations "checksum/settings" }}
      {{ toJson $name }}: {{ toJson $text }}
      {{- end }}
  spec:
    enableServiceLinks: false
    # Only the autoscaler, beside the head, calls Kubernetes.
    automountServiceAccountToken: {{ $head }}
    terminationGracePeriodSeconds: {{ ternary 30 (add $values.drainSeconds 45) $head }}
    {{- with $values.podSecurityContext }}
    securityContext: {{ include "baton.pruned" . }}
    {{- end }}
    {{- with $values.image.pullSecrets }}
    imagePullSecrets:
      {{- range . }}
      - name: {{ quote . }}
      {{- end }}
    {{- end }}
    {{- with $group.nodeSelector }}
    nodeSelector: {{ toJson . }}
    {{- end }}
    {{- range $key := list "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
    {{- with get $group $key }}
    {{ $key }}: {{ include "baton.pruned" . }}
    {{- end }}
    {{- end }}
    containers:
      - name: ray
        image: {{ include "baton.image" .root | quote }}
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
            {{- if $rdma }}
            add: [IPC_LOCK]
            {{- end }}
        resources:
          limits:
            cpu: {{ int $group.cpus | quote }}
            memory: {{ include "baton.gibibytes" $group.memoryGi }}
            {{- if $gpus }}
            nvidia.com/gpu: {{ $gpus | quote }}
            {{- end }}
            {{- if $rdma }}
            {{ $values.rdma.resource | quote }}: "1"
            {{- end }}
        {{- if $head }}
        ports:
          - {name: gcs-server, containerPort: 6379}
          - {name: dashboard, containerPort: 8265}
        {{- else if $group.workers }}
        # KubeRay's own probe would wait for Serve's proxy, which Baton does not run.
        readinessProbe:
          httpGet: {path: /api/healthz, port: 52365}
          periodSeconds: 5
          timeoutSeconds: 5
        {{- else }}
        ports:
          - {name: serve, containerPort: 8000}
        readinessProbe:
          httpGet: {path: /health, port: serve}
          periodSeconds: 1
          timeoutSeconds: 5
          failureThreshold: 2
        {{- end }}
        env:
          {{- include "baton.env" . | trim | nindent 10 }}
        {{- with $values.envSecret }}
        envFrom:
          - secretRef: {name: {{ quote . }}}
        {{- end }}
        volumeMounts:
          - {name: shm, mountPath: /dev/shm}
          {{- if not $head }}
          - {name: models, mountPath: /models}
          {{- end }}
          {{- with $cacheDir }}
          - {name: cache, mountPath: {{ toJson . }}}
          {{- end }}
          {{- if $keysSecret }}
          {{- /* The whole folder: Kubernetes never updates a subPath. */}}
          - {name: keys, mountPath: /etc/baton/keys, readOnly: true}
          {{- end }}
          {{- if $values.auth.tlsSecret }}
          - {name: tls, mountPath: /etc/baton/tls, readOnly: true}
          {{- end }}
    volumes:
      - name: shm
        emptyDir: {medium: Memory, sizeLimit: {{ include "baton.gibibytes" (max 1 (mul $group.workers $values.sharedMemoryGi)) }} }
      {{- if not $head }}
      - {{ merge (dict "name" "models") ($values.modelCache | default (dict "emptyDir" dict)) | include "baton.pruned" }}
      {{- end }}
      {{- if $cacheDir }}
      - {{ merge (dict "name" "cache") ($values.diskCache | default (dict "emptyDir" dict)) | include "baton.pruned" }}
      {{- end }}
      {{- with $keysSecret }}
      - name: keys
        secret: {secretName: {{ quote . }}}
      {{- end }}
      {{- with $values.auth.tlsSecret }}
      - name: tls
        secret: {secretName: {{ quote . }}}
      {{- end }}
{{- end }}

{{- define "baton.env" -}}
{{- $values := .root.Values }}
{{- $env := .root.Files.Get "files/env.yaml" | fromYaml }}
{{- /* On SIGTERM Ray waits this long for the node to empty. Serve begins the drain in time to end within it. */}}
{{- $_ := set $env "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S" (add $values.drainSeconds 30) }}
{{- if eq .group.name "head" }}
{{- /* It has no streams, and never empties. */}}
{{- $_ = set $env "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S" 0 }}
{{- end }}
{{- if and .group.gpus (eq ($values.settings.engine | default "torch") "torch") (not (include "baton.readOnlyModels" .root)) }}
{{- /* A vLLM worker puts every library's kernels under VLLM_CACHE_ROOT by itself. */}}
{{- $_ = set $env "TRITON_CACHE_DIR" "/models/kernels/triton" }}
{{- end }}
{{- if eq (toString $values.settings.engine) "sglang" }}
{{- $_ = set $env "SGLANG_CACHE_DIR" (include "baton.readOnlyModels" .root | empty | ternary "/models/kernels/sglang" "/tmp/sglang") }}
{{- end }}
{{- if not .group.gpus }}
{{- /* An image that says `all` would show a pod without GPUs every GPU of its node. */}}
{{- $_ = set $env "NVIDIA_VISIBLE_DEVICES" "void" }}
{{- end }}
{{- range $name, $value := $values.env }}
{{- $_ = set $env $name $value }}
{{- end }}
{{- range $name, $value := $env }}
{{- /* toJson keeps 1000000 from becoming 1e+06, and $$ keeps Kubernetes from expanding $(NAME). */}}
- name: {{ quote $name }}
  {{- with kindIs "string" $value | ternary $value (toJson $value) }}
  value: {{ replace "$" "$$" . | toJson }}
  {{- end }}
{{- end }}
{{- range list "api_keys" "admin_key" "cluster_token" }}
- name: BATON_{{ upper . }}
  valueFrom:
    secretKeyRef: {name: {{ include "baton.secret" $.root | quote }}, key: {{ . }}}
{{- end }}
{{- end }}
