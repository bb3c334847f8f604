# For `promtool test rules`.
rule_files: [../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'pointsman_worker_healthy{job="g", worker="down"}', values: 0x15 }
      - { series: 'pointsman_worker_healthy{job="g", worker="drained"}', values: 0x15 }
      - { series: 'pointsman_worker_healthy{job="g", worker="hung"}', values: 1x15 }
      - { series: 'pointsman_worker_draining{job="g", worker="drained"}', values: 1x15 }
      - { series: 'pointsman_worker_silent_seconds{job="g", worker="hung"}', values: 0+60x15 }
      - { series: 'pointsman_requests_total{job="g", status="499"}', values: 0+100x15 }
      - { series: 'pointsman_unserved_requests_total{job="g", kind="abandoned", cause="no_reply"}', values: 0+100x15 }
      - { series: 'pointsman_model_requests_total{job="g", model="wanted"}', values: 0+5x15 }
      - { series: 'pointsman_model_requests_total{job="g", model="idle"}', values: 7x15 }
      - { series: 'pointsman_model_workers{job="g", model="wanted"}', values: 0x15 }
      - { series: 'pointsman_model_workers{job="g", model="idle"}', values: 0x15 }
    promql_expr_test:
      - expr: sum by (alertname, worker, model) (ALERTS{alertstate="firing"})
        eval_time: 14m
        exp_samples:
          - { labels: '{alertname="PointsmanWorkerDown", worker="down"}', value: 1 }
          - { labels: '{alertname="PointsmanWorkerSilent", worker="hung"}', value: 1 }
          - { labels: '{alertname="PointsmanClientsGiveUp"}', value: 1 }
          - { labels: '{alertname="PointsmanModelHasNoWorker", model="wanted"}', value: 1 }
