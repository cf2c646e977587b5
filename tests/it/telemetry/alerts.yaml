# For `promtool test rules`.
rule_files: [../../../charts/baton/files/alerts.yaml]

tests:
  - name: a healthy cluster, whose clients make mistakes, and a full etcd of somebody else's
    interval: 1m
    input_series:
      - {series: 'baton_workers{baton_cluster="a", instance="g", role="both"}', values: 2+0x30}
      - {series: 'baton_workers{baton_cluster="a", instance="g", role="generation"}', values: 0+0x30}
      - {series: 'baton_workers_registered{baton_cluster="a", instance="g"}', values: 2+0x30}
      - {series: 'baton_requests_total{baton_cluster="a", outcome="ok"}', values: 0+100x30}
      - {series: 'baton_model_workers{baton_cluster="a", instance="g", model_name="m"}', values: 2+0x30}
      - {series: 'baton_requests_total{baton_cluster="a", outcome="invalid_argument"}', values: 0+50x30}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{instance="e"}', values: 99+0x30}
      - {series: 'etcd_server_quota_backend_bytes{instance="e"}', values: 100+0x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 25m, exp_samples: []}

  - name: a cluster with everything wrong
    interval: 1m
    input_series:
      - {series: 'up{baton_cluster="a", instance="w"}', values: 0+0x30}
      - {series: 'baton_workers{baton_cluster="a", instance="g", role="prefill"}', values: 1+0x30}
      - {series: 'baton_workers{baton_cluster="a", instance="g", role="both"}', values: 0+0x30}
      - {series: 'baton_workers_registered{baton_cluster="a", instance="g"}', values: 2+0x30}
      - {series: 'baton_requests_total{baton_cluster="a", outcome="ok"}', values: 0+100x30}
      - {series: 'baton_requests_total{baton_cluster="a", outcome="unavailable"}', values: 0+5x30}
      - {series: 'baton_rejections_total{baton_cluster="a"}', values: 0+5x30}
      - {series: 'baton_time_to_first_token_seconds_bucket{baton_cluster="a", le="8.192"}', values: 0+50x30}
      - {series: 'baton_time_to_first_token_seconds_bucket{baton_cluster="a", le="+Inf"}', values: 0+100x30}
      - {series: 'baton_worker_available{baton_cluster="a", instance="w"}', values: 0+0x30}
      - {series: 'baton_outdated_workers{baton_cluster="a", instance="g"}', values: 1+0x30}
      - {series: 'baton_preemptions_total{baton_cluster="a", instance="w"}', values: 0+20x30}
      - {series: 'baton_handoffs_total{baton_cluster="a", outcome="fallback"}', values: 0+5x30}
      - {series: 'baton_sessions_used_bytes{baton_cluster="a", instance="g"}', values: 81+0x30}
      - {series: 'baton_sessions_budget_bytes{baton_cluster="a", instance="g"}', values: 100+0x30}
      - {series: 'baton_etcd_reachable{baton_cluster="a", instance="g"}', values: 0+0x30}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{baton_cluster="a", instance="e"}', values: 81+0x30}
      - {series: 'etcd_server_quota_backend_bytes{baton_cluster="a", instance="e"}', values: 100+0x30}
    promql_expr_test:
      # All but BatonNoGateway and those about one model.
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 25m, exp_samples: [{labels: "{}", value: 13}]}

  - name: a model that has lost its workers, beside one that only one gateway cannot reach
    interval: 1m
    input_series:
      - {series: 'baton_workers{baton_cluster="a", instance="g", role="both"}', values: 1+0x30}
      - {series: 'baton_scale_from_zero_timeout_seconds{baton_cluster="a", instance="g"}', values: 0+0x30}
      - {series: 'baton_model_workers{baton_cluster="a", instance="g", model_name="lost"}', values: 1 0+0x29}
      - {series: 'baton_model_workers{baton_cluster="a", instance="h", model_name="lost"}', values: 1 0+0x29}
      - {series: 'baton_model_workers{baton_cluster="a", instance="g", model_name="m"}', values: 1+0x30}
      - {series: 'baton_model_workers{baton_cluster="a", instance="h", model_name="m"}', values: 0+0x30}
    promql_expr_test:
      - expr: ALERTS
        eval_time: 25m
        exp_samples:
          - labels: 'ALERTS{alertname="BatonModelHasNoWorker", alertstate="firing", baton_cluster="a", model_name="lost", severity="critical"}'
            value: 1

  - name: two models at zero, of which one has turned a request away
    interval: 1m
    input_series:
      - {series: 'baton_workers{baton_cluster="a", instance="g", role="both"}', values: 0+0x30}
      - {series: 'baton_scale_from_zero_timeout_seconds{baton_cluster="a", instance="g"}', values: 60+0x30}
      - {series: 'baton_model_workers{baton_cluster="a", instance="g", model_name="idle"}', values: 0+0x30}
      - {series: 'baton_model_workers{baton_cluster="a", instance="g", model_name="wanted"}', values: 0+0x30}
      - {series: 'baton_rejections_total{baton_cluster="a", instance="g", model_name="idle"}', values: 0+0x30}
      - {series: 'baton_rejections_total{baton_cluster="a", instance="g", model_name="wanted"}', values: 0+0x12 1+0x17}
    promql_expr_test:
      - expr: ALERTS
        eval_time: 25m
        exp_samples:
          - labels: 'ALERTS{alertname="BatonModelDoesNotStart", alertstate="firing", baton_cluster="a", model_name="wanted", severity="critical"}'
            value: 1

  - name: a cluster that has gone
    interval: 1m
    input_series: []
    promql_expr_test:
      - expr: ALERTS
        eval_time: 10m
        exp_samples:
          - {labels: 'ALERTS{alertname="BatonNoGateway", alertstate="firing", severity="critical"}', value: 1}
