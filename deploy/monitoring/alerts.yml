groups:
  - name: stretto
    rules:
      - alert: StrettoUnreachable
        expr: up{job="stretto"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server answers no scrape.

      - alert: StrettoReplicaDown
        expr: stretto_replica_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A replica has not come back. The log says why it died.

      - alert: StrettoStalled
        expr: |
          stretto_requests_running > 0 and rate(stretto_batch_size_count[2m]) == 0
            unless max_over_time(stretto_replica_paused[2m]) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A replica holds requests and runs no steps.

      - alert: StrettoRequestsFailing
        expr: |
          sum without (replica, finish_reason) (rate(stretto_requests_total{finish_reason="error"}[5m]))
            / sum without (replica, finish_reason) (rate(stretto_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of sequences end with an error.

      - alert: StrettoReplicaRestarting
        expr: increase(stretto_replica_restarts_total[30m]) > 1.5
        labels: {severity: warning}
        annotations:
          summary: A replica has died twice in half an hour.

      - alert: StrettoTurningAway
        expr: sum without (replica, status) (rate(stretto_refusals_total{status=~"429|503"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests get 429 or 503. Add replicas.

      - alert: StrettoWaitingForGpu
        expr: histogram_quantile(0.9, rate(stretto_queue_wait_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of sequences queue for over 5 s. Add replicas, or raise --max-num-seqs.

      - alert: StrettoWaitingForGrammars
        expr: histogram_quantile(0.9, rate(stretto_grammar_wait_seconds_bucket[5m])) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of constrained sequences wait over 2.5 s. Raise --grammar-compilers.

      - alert: StrettoCompilesFailing
        expr: |
          sum without (engine, outcome) (
            increase(stretto_grammar_compiles_total{outcome=~"timeout|busy|error"}[15m])
          ) > 5
        labels: {severity: warning}
        annotations:
          summary: Compiles time out, crash or find no free compiler.

      - alert: StrettoKvCacheThrashing
        expr: rate(stretto_preemptions_total[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sequences keep losing their KV. Lower --max-num-seqs, or add memory.
