rule_files: [../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'pool_promise_judged_total{gen_ai_request_model="bad",pool_target="ttft"}', values: 0+100x30 }
      - { series: 'pool_promise_missed_total{gen_ai_request_model="bad",pool_target="ttft"}', values: 0+2x30 }
      - { series: 'pool_promise_judged_total{gen_ai_request_model="good",pool_target="ttft"}', values: 0+1000x30 }
      - { series: 'pool_promise_missed_total{gen_ai_request_model="good",pool_target="ttft"}', values: 0+2x30 }
      - { series: 'pool_requests_total{gen_ai_request_model="bad",pool_outcome="refused"}', values: 0+10x30 }
      - { series: 'pool_requests_total{gen_ai_request_model="bad",pool_outcome="failed"}', values: 0+10x30 }
      - { series: 'pool_requests_total{gen_ai_request_model="bad",pool_outcome="completed"}', values: 0+80x30 }
      - { series: 'pool_requests_total{gen_ai_request_model="good",pool_outcome="limited"}', values: 0+900x30 }
      - { series: 'pool_requests_total{gen_ai_request_model="good",pool_outcome="refused"}', values: 0+1x30 }
      - { series: 'pool_requests_total{gen_ai_request_model="good",pool_outcome="completed"}', values: 0+99x30 }
      - { series: 'pool_requests_total{gen_ai_request_model="cold",pool_outcome="unavailable"}', values: 0+10x30 }
      - { series: 'pool_model_on_demand{gen_ai_request_model="cold"}', values: 1x30 }
      - { series: 'pool_replica_circuit{gen_ai_request_model="bad",pool_state="open"}', values: 1x30 }
      - { series: 'pool_replica_circuit{gen_ai_request_model="good",pool_state="open"}', values: 0x22 1 0x7 }
      - { series: 'pool_replica_circuit{gen_ai_request_model="good",pool_state="closed"}', values: 1x22 0 1x7 }
    promql_expr_test:
      - expr: count by (alertname, gen_ai_request_model) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="PoolPromiseBroken",gen_ai_request_model="bad"}', value: 1 }
          - { labels: '{alertname="PoolReplicaFailing",gen_ai_request_model="bad"}', value: 1 }
          - { labels: '{alertname="PoolRefusing",gen_ai_request_model="bad"}', value: 1 }
          - { labels: '{alertname="PoolRequestsFailing",gen_ai_request_model="bad"}', value: 1 }
  # Twelve clients give up late, all within one minute.
  - interval: 1m
    input_series:
      - { series: 'pool_promise_judged_total{gen_ai_request_model="m",pool_target="ttft"}', values: 1x5 13x20 }
      - { series: 'pool_promise_missed_total{gen_ai_request_model="m",pool_target="ttft"}', values: 0x5 12x20 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - { labels: '{alertname="PoolPromiseBroken"}', value: 1 }
