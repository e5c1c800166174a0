# Prometheus rules for a pool whose ops port is scraped by a job named gpu-pool.
groups:
  - name: gpu-pool
    rules:
      - alert: PoolPromiseBroken
        # Requires at least three misses, because one late request among a few means little.
        expr: |
          rate(pool_promise_missed_total[10m]) / rate(pool_promise_judged_total[10m]) > 0.01
            and increase(pool_promise_missed_total[10m]) >= 3
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.gen_ai_request_model }} misses its {{ $labels.pool_target }} target for {{ $value | humanizePercentage }} of requests"
          description: "`pool logs requests` has those requests, and `pool why ID` explains one."

      - alert: PoolRefusing
        expr: |
          sum without (pool_tier, pool_outcome) (rate(pool_requests_total{pool_outcome="refused"}[10m]))
            / sum without (pool_tier, pool_outcome) (rate(pool_requests_total{pool_tier!="batch",pool_outcome=~"refused|completed|abandoned|failed"}[10m]))
            > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.gen_ai_request_model }} refuses {{ $value | humanizePercentage }} of requests"
          description: "It needs another GPU: `pool add-gpu` or `pool move`."

      - alert: PoolReplicaFailing
        expr: avg_over_time(pool_replica_circuit{pool_state="open"}[5m]) > 0.5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The circuit breaker keeps {{ $labels.pool_replica }} of {{ $labels.gen_ai_request_model }} out of the routing"
          description: "`pool status` says how its engine fails."

      - alert: PoolRequestsFailing
        # On-demand models answer 503 while they load, so their 503s are not counted.
        expr: |
          sum without (pool_tier, pool_outcome) (
              rate(pool_requests_total{pool_outcome="failed"}[5m])
                or (rate(pool_requests_total{pool_outcome="unavailable"}[5m])
                  unless ignoring (pool_tier, pool_outcome) pool_model_on_demand == 1))
            / sum without (pool_tier, pool_outcome) (rate(pool_requests_total{pool_tier!="batch"}[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.gen_ai_request_model }} fail or find no replica"
          description: "`pool status` says why."

      - alert: PoolGpuQuarantined
        expr: pool_gpu_state{pool_state="quarantined"} == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.hw_id }} is quarantined"
          description: "`pool status` gives the cause and the fix."

      - alert: PoolStateProblem
        expr: pool_problems > 0 or increase(pool_lost_records_total[10m]) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A part of the pool itself is failing, such as the ledger, the keys, the router or Ray
          description: "`pool status` says which."

      - alert: PoolDown
        expr: up{job="gpu-pool"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The pool at {{ $labels.instance }} does not answer"
