# Prometheus rules for a pool whose ops port is scraped by a job named gpu-pool.
# Each one follows a reason for the verdict that `pool status` shows. One or two missed requests wake nobody.
groups:
  - name: gpu-pool
    rules:
      - alert: PoolPromiseBroken
        expr: max without (pool_condition) (pool_concerns{pool_condition="broken"} >= 3 or pool_concerns{pool_condition="stalled"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.gen_ai_request_model }} misses its SLA"
          description: &advice "`pool status` gives the cause, and a command that helps."

      - alert: PoolRequestsFailing
        expr: max without (pool_condition) (pool_concerns{pool_condition="failing"} >= 3 or pool_concerns{pool_condition="down"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: 'Requests to {{ or $labels.gen_ai_request_model "the pool" }} fail or find no replica'
          description: *advice

      - alert: PoolRefusing
        expr: pool_concerns{pool_condition="refusing"}
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.gen_ai_request_model }} refuses requests"
          description: *advice

      - alert: PoolRejecting
        expr: pool_concerns{pool_condition="rejecting"}
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'No caller of {{ or $labels.gen_ai_request_model "the pool" }} gets an answer'
          description: *advice

      - alert: PoolReplicaFailing
        expr: max without (pool_condition) (pool_concerns{pool_condition=~"circuit_open|engine_down"})
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The engine of {{ $labels.gen_ai_request_model }} on {{ $labels.pool_replica }} is down or fails requests"
          description: *advice

      - alert: PoolNotReady
        expr: max without (pool_condition) (pool_concerns{pool_condition=~"starting|partly_ready"})
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: Some replicas have not been ready for an hour
          description: *advice

      - alert: PoolGpuQuarantined
        expr: pool_concerns{pool_condition="quarantined"}
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.hw_id }} is quarantined"
          description: *advice

      - alert: PoolStateProblem
        # A problem is only amber while callers are served, but a failing ledger loses bills.
        expr: max without (pool_condition) (pool_concerns{pool_condition=~"problem|router_down|router_restarted"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A part of the pool itself is failing, such as the ledger, the keys, the router or Ray
          description: *advice

      - alert: PoolDown
        expr: up{job="gpu-pool"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The pool at {{ $labels.instance }} does not answer"
