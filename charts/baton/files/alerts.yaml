# Prometheus rules. Each target needs the label baton_cluster, which the chart's ServiceMonitors add.
groups:
  - name: baton
    rules:
      - alert: BatonNoGateway
        expr: absent(baton_workers{baton_cluster!=""})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gateway can be scraped.
          description: Check the pods, the scrape's labels and `networkPolicy.scrapers`.

      - alert: BatonNoWorker
        expr: |
          sum by (baton_cluster, instance) (baton_workers{baton_cluster!="", role!="prefill"}) == 0
            unless on (baton_cluster, instance) baton_scale_from_zero_timeout_seconds{baton_cluster!=""} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The gateway {{ $labels.instance }} has no worker that generates.
          description: Read the workers' logs.

      - alert: BatonModelHasNoWorker
        expr: |
          max by (baton_cluster, model_name) (baton_model_workers{baton_cluster!=""}) == 0
            unless on (baton_cluster) baton_scale_from_zero_timeout_seconds{baton_cluster!=""} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The model {{ $labels.model_name }} has no worker, so its requests get 503.
          description: Read its workers' logs. If it has been retired, delete its record under `/baton/CLUSTER/models/` in etcd.

      # Where a model is scaled to zero, having no worker is a fault only once requests are turned away.
      - alert: BatonModelDoesNotStart
        expr: |
          max by (baton_cluster, model_name) (baton_model_workers{baton_cluster!=""}) == 0
            and on (baton_cluster) baton_scale_from_zero_timeout_seconds{baton_cluster!=""} > 0
            and on (baton_cluster, model_name) increase(baton_rejections_total{baton_cluster!=""}[15m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Requests have waited in vain for the model {{ $labels.model_name }}, and it still has no worker.
          description: Check the autoscaler, and look for a pod that is pending or restarts.

      - alert: BatonRequestsFailing
        expr: |
          sum by (baton_cluster) (rate(baton_requests_total{baton_cluster!="", outcome=~"unavailable|internal"}[5m]))
            / sum by (baton_cluster) (rate(baton_requests_total{baton_cluster!=""}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail through no fault of their own."
          description: Find `request failed` and `request refused` in the gateways' logs.

      - alert: BatonOverloaded
        expr: |
          sum by (baton_cluster) (rate(baton_rejections_total{baton_cluster!=""}[5m]))
            / sum by (baton_cluster) (rate(baton_requests_total{baton_cluster!=""}[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are turned away."
          description: Add workers. A longer queue only makes requests wait.

      - alert: BatonSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (baton_cluster, le) (rate(baton_time_to_first_token_seconds_bucket{baton_cluster!=""}[5m]))) > 8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits {{ $value | humanizeDuration }} or more for its first token.
          description: Add workers if the time is spent in the queue; otherwise prompts are long.

      - alert: BatonProcessDown
        expr: up{baton_cluster!=""} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          description: Look for a pod that restarts.

      - alert: BatonWorkerUnavailable
        expr: baton_worker_available{baton_cluster!=""} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The worker {{ $labels.instance }} is stuck, or its group is not whole.
          description: Its log says what it waits for.

      - alert: BatonWorkerUnreachable
        expr: |
          max by (baton_cluster, instance) (baton_workers_registered{baton_cluster!=""})
            > sum by (baton_cluster, instance) (baton_workers{baton_cluster!=""})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The gateway {{ $labels.instance }} has no link to a registered worker.
          description: Find `no link to a worker` in the gateway's log.

      - alert: BatonWorkerOutdated
        expr: max by (baton_cluster) (baton_outdated_workers{baton_cluster!=""}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} workers lack their model's latest weights, and get no requests."
          description: Repeat the latest call of `/update_weights_from_disk`.

      - alert: BatonPreempting
        expr: rate(baton_preemptions_total{baton_cluster!=""}[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The KV pool of {{ $labels.instance }} is too small for its load.
          description: Lower `--max-num-seqs`, enlarge the KV pool or add workers.

      - alert: BatonHandOffsFailing
        expr: |
          sum by (baton_cluster) (rate(baton_handoffs_total{baton_cluster!="", outcome="fallback"}[5m]))
            / sum by (baton_cluster) (rate(baton_handoffs_total{baton_cluster!=""}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Generation workers compute {{ $value | humanizePercentage }} of the long prompts themselves.
          description: Find `computing a prompt here instead` in the workers' logs.

      - alert: BatonSessionsNearlyFull
        expr: max by (baton_cluster) (baton_sessions_used_bytes{baton_cluster!=""} / baton_sessions_budget_bytes) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sessions hold {{ $value | humanizePercentage }} of their budget.
          description: Close a tenant's sessions, lower `--session-ttl`, or raise the budget and etcd's quota.

      - alert: BatonEtcdUnreachable
        expr: baton_etcd_reachable{baton_cluster!=""} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The gateway {{ $labels.instance }} cannot reach etcd, so sessions fail and new workers get nothing.
          description: Restore etcd.

      - alert: BatonEtcdNearlyFull
        expr: etcd_mvcc_db_total_size_in_bytes{baton_cluster!=""} / etcd_server_quota_backend_bytes > 0.8
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: etcd on {{ $labels.instance }} is at {{ $value | humanizePercentage }} of its quota.
          description: Compact and defragment etcd, or raise its quota.
