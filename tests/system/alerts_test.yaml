rule_files: [../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      # A model that goes from one trouble to a related one stays in the same alert.
      - { series: 'pool_concerns{gen_ai_request_model="late",pool_condition="stalled"}', values: _x68 1 1 stale }
      - { series: 'pool_concerns{gen_ai_request_model="late",pool_condition="broken"}', values: _x70 12x5 }
      - { series: 'pool_concerns{gen_ai_request_model="gone",pool_condition="down"}', values: 1x75 }
      - { series: 'pool_concerns{gen_ai_request_model="full",pool_condition="refusing"}', values: 1x75 }
      - { series: 'pool_concerns{gen_ai_request_model="flaky",pool_condition="circuit_open"}', values: 1x75 }
      - { series: 'pool_concerns{pool_condition="partly_ready"}', values: 1x75 }
      - { series: 'pool_concerns{pool_condition="router_down"}', values: 1x75 }
      - { series: 'pool_concerns{gen_ai_request_model="lost",pool_condition="rejecting"}', values: 1x75 }
      # These are too brief, or harmless.
      - { series: 'pool_concerns{gen_ai_request_model="once",pool_condition="failing"}', values: 1x75 }
      - { series: 'pool_concerns{gen_ai_request_model="burst",pool_condition="refusing"}', values: _x66 1x5 }
      - { series: 'pool_concerns{gen_ai_request_model="crash",pool_condition="engine_down"}', values: _x69 1x2 }
      - { series: 'pool_concerns{gen_ai_request_model="slow",pool_condition="note"}', values: 1x75 }
    promql_expr_test:
      - expr: count by (alertname, gen_ai_request_model) (ALERTS{alertstate="firing"})
        eval_time: 71m
        exp_samples:
          - { labels: '{alertname="PoolPromiseBroken",gen_ai_request_model="late"}', value: 1 }
          - { labels: '{alertname="PoolRequestsFailing",gen_ai_request_model="gone"}', value: 1 }
          - { labels: '{alertname="PoolRefusing",gen_ai_request_model="full"}', value: 1 }
          - { labels: '{alertname="PoolReplicaFailing",gen_ai_request_model="flaky"}', value: 1 }
          - { labels: '{alertname="PoolRejecting",gen_ai_request_model="lost"}', value: 1 }
          - { labels: '{alertname="PoolNotReady"}', value: 1 }
          - { labels: '{alertname="PoolStateProblem"}', value: 1 }
