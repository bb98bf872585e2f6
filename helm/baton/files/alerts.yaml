# Prometheus rules. The chart replaces job="baton" with the release's own job.
groups:
  - name: baton
    rules:
      - alert: BatonNoDecodeWorkers
        expr: absent(baton_sequences_running{job="baton", role="decode"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router reports a decode worker.
          description: Requests get 503, or no router is up. See the Serve page of Ray's dashboard.

      - alert: BatonServerErrors
        expr: >-
          sum by (job) (rate(baton_requests_total{job="baton", status=~"5.."}[5m]))
          / sum by (job) (rate(baton_requests_total{job="baton"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests end in a server error."
          description: The routers' logs give each cause, by request id.

      - alert: BatonKeysFileBroken
        expr: max by (job) (baton_keys_file_broken{job="baton"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The keys file has a mistake.
          description: The routers keep their last keys, and no new one can start. Their logs name the line.

      - alert: BatonDamagedPages
        expr: sum by (job, worker) (increase(baton_guard_trips_total{job="baton", guard="digest"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Pages reached {{ $labels.worker }} with a wrong digest.
          description: Nothing was decoded from them. Suspect the memory, GPUs or network of it and its sources.

      - alert: BatonWrongWorker
        expr: sum by (job) (increase(baton_wrong_workers_total{job="baton"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: A worker computed wrongly, and was taken out of service.
          description: >-
            The routers' logs name it. Its last answers may have been wrong.
            Test its GPU and memory, since its replacement may run on the same ones.

      - alert: BatonProbesDiffer
        expr: >-
          sum by (job, worker, check)
          (increase(baton_probes_total{job="baton", outcome=~"different|broken"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} fails the {{ $labels.check }} check of its probes."
          description: >-
            It stays in service where rounding or another worker could be the cause.
            Read its log, and run baton verify.

      - alert: BatonProbesUnanswered
        expr: >-
          sum by (job, worker)
          (increase(baton_probes_total{job="baton", check="own", outcome="unanswered"}[15m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} leaves its probes unanswered."
          description: It has no room for them, so a wrong computation would go unseen. Add workers.

      - alert: BatonDamagedCache
        expr: sum by (job, worker) (increase(baton_damaged_pages_total{job="baton"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Pages changed while they lay in the prefix cache of {{ $labels.worker }}.
          description: It has evicted them and done the work again. Test the memory of its device.

      - alert: BatonCacheTierFaults
        expr: sum by (job, worker, tier, kind) (increase(baton_tier_faults_total{job="baton"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} cache of {{ $labels.worker }} has a fault: {{ $labels.kind }}."
          description: Answers are not affected, but more prompts are computed. Its log says what to do.

      - alert: BatonTcpFallback
        expr: sum by (job, worker) (increase(baton_tcp_fallbacks_total{job="baton"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} reads pages over TCP, since NIXL has no direct path."
          description: >-
            Its log gives the reason. Give both pools an RDMA device, or one pod.
            If TCP is what you want, set the transport to grpc.

      - alert: BatonHandoffsFailing
        expr: >-
          sum by (job) (rate(baton_handoffs_total{job="baton", outcome!~"committed|cancelled"}[5m]))
          / sum by (job) (rate(baton_handoffs_total{job="baton"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of handoffs end without a commit."
          description: Decode workers then compute prompts themselves. If the outcome is busy, add prefill workers.

      - alert: BatonPagesQuarantined
        expr: baton_pages{job="baton", state="quarantined"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} holds pages for a read that does not end."
          description: One of its sources has stopped without closing its connection.

      - alert: BatonRequestsWaiting
        expr: >-
          sum by (job, role) (baton_requests_queued{job="baton"} or baton_sequences_waiting{job="baton"})
          > sum by (job, role) (baton_sequences_running{job="baton"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More sequences wait than run in the {{ $labels.role }} pool.
          description: Add workers to it.
