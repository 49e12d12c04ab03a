# promtool test rules alerts_test.yml
# Replica 0 (or the instance "bad") is in trouble, and its neighbour is just short of it.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="stretto", instance="bad"}', values: 1 0x9}
      - {series: 'up{job="stretto", instance="good"}', values: 1 0 1x8}
      - {series: 'up{job="another"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: StrettoUnreachable}
      - eval_time: 3m
        alertname: StrettoUnreachable
        exp_alerts:
          - exp_labels: {severity: critical, job: stretto, instance: bad}
            exp_annotations: {summary: The server answers no scrape.}

  - interval: 1m
    input_series:
      - {series: 'stretto_replica_up{replica="0"}', values: 1 0x9}
      - {series: 'stretto_replica_up{replica="1"}', values: 1 0 0 0 1x6}
      - {series: 'stretto_replica_restarts_total{replica="0"}', values: 0x4 1x4 2x40}
      - {series: 'stretto_replica_restarts_total{replica="1"}', values: 0x4 1x45}
    alert_rule_test:
      - {eval_time: 3m, alertname: StrettoReplicaDown}
      - eval_time: 6m
        alertname: StrettoReplicaDown
        exp_alerts:
          - exp_labels: {severity: critical, replica: "0"}
            exp_annotations: {summary: A replica has not come back. The log says why it died.}
      - eval_time: 15m
        alertname: StrettoReplicaRestarting
        exp_alerts:
          - exp_labels: {severity: warning, replica: "0"}
            exp_annotations: {summary: A replica has died twice in half an hour.}
      - {eval_time: 45m, alertname: StrettoReplicaRestarting}

  - interval: 1m
    input_series:
      - {series: 'stretto_requests_running{replica="0"}', values: 3x10}
      - {series: 'stretto_batch_size_count{replica="0"}', values: 50x10}
      - {series: 'stretto_requests_running{replica="1"}', values: 3x10}
      - {series: 'stretto_batch_size_count{replica="1"}', values: 0+1x10}
      - {series: 'stretto_requests_running{replica="2"}', values: 0x10}
      - {series: 'stretto_batch_size_count{replica="2"}', values: 50x10}
      - {series: 'stretto_requests_running{replica="3"}', values: 4x10}
      - {series: 'stretto_batch_size_count{replica="3"}', values: 50x10}
      - {series: 'stretto_replica_paused{replica="3"}', values: 1x10}
    alert_rule_test:
      - eval_time: 5m
        alertname: StrettoStalled
        exp_alerts:
          - exp_labels: {severity: critical, replica: "0"}
            exp_annotations: {summary: A replica holds requests and runs no steps.}

  - interval: 1m
    input_series:
      - {series: 'stretto_requests_total{instance="bad", replica="0", finish_reason="error"}', values: 0+6x20}
      - {series: 'stretto_requests_total{instance="bad", replica="1", finish_reason="stop"}', values: 0+94x20}
      - {series: 'stretto_requests_total{instance="good", replica="0", finish_reason="error"}', values: 0+4x20}
      - {series: 'stretto_requests_total{instance="good", replica="1", finish_reason="stop"}', values: 0+96x20}
      - {series: 'stretto_requests_total{instance="idle", replica="0", finish_reason="error"}', values: 9x20}
      - {series: 'stretto_refusals_total{instance="bad", status="429"}', values: 0+1x20}
      - {series: 'stretto_refusals_total{instance="good", status="400"}', values: 0+99x20}
      - {series: 'stretto_refusals_total{instance="good", status="503"}', values: 0x8 50x11}
    alert_rule_test:
      - eval_time: 10m
        alertname: StrettoRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations: {summary: Over 5% of sequences end with an error.}
      - eval_time: 10m
        alertname: StrettoTurningAway
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: Requests get 429 or 503. Add replicas.}

  - interval: 1m
    input_series:
      - {series: 'stretto_queue_wait_seconds_bucket{replica="0", le="5.0"}', values: 0+85x20}
      - {series: 'stretto_queue_wait_seconds_bucket{replica="1", le="5.0"}', values: 0+95x20}
      - {series: 'stretto_queue_wait_seconds_bucket{replica="0", le="10.0"}', values: 0+100x20}
      - {series: 'stretto_queue_wait_seconds_bucket{replica="1", le="10.0"}', values: 0+100x20}
      - {series: 'stretto_queue_wait_seconds_bucket{replica="0", le="+Inf"}', values: 0+100x20}
      - {series: 'stretto_queue_wait_seconds_bucket{replica="1", le="+Inf"}', values: 0+100x20}
      - {series: 'stretto_grammar_wait_seconds_bucket{replica="0", le="2.5"}', values: 0+85x20}
      - {series: 'stretto_grammar_wait_seconds_bucket{replica="1", le="2.5"}', values: 0+95x20}
      - {series: 'stretto_grammar_wait_seconds_bucket{replica="0", le="5.0"}', values: 0+100x20}
      - {series: 'stretto_grammar_wait_seconds_bucket{replica="1", le="5.0"}', values: 0+100x20}
      - {series: 'stretto_grammar_wait_seconds_bucket{replica="0", le="+Inf"}', values: 0+100x20}
      - {series: 'stretto_grammar_wait_seconds_bucket{replica="1", le="+Inf"}', values: 0+100x20}
      - {series: 'stretto_preemptions_total{replica="0"}', values: 0+40x20}
      - {series: 'stretto_preemptions_total{replica="1"}', values: 0+20x20}
      - {series: 'stretto_grammar_compiles_total{replica="0", outcome="timeout"}', values: 0+1x20}
      - {series: 'stretto_grammar_compiles_total{replica="1", outcome="timeout"}', values: 0x9 4x10}
      - {series: 'stretto_grammar_compiles_total{replica="1", outcome="invalid"}', values: 0+9x20}
    alert_rule_test:
      - {eval_time: 8m, alertname: StrettoWaitingForGpu}
      - eval_time: 15m
        alertname: StrettoWaitingForGpu
        exp_alerts:
          - exp_labels: {severity: warning, replica: "0"}
            exp_annotations:
              summary: A tenth of sequences queue for over 5 s. Add replicas, or raise --max-num-seqs.
      - eval_time: 15m
        alertname: StrettoWaitingForGrammars
        exp_alerts:
          - exp_labels: {severity: warning, replica: "0"}
            exp_annotations:
              summary: A tenth of constrained sequences wait over 2.5 s. Raise --grammar-compilers.
      - eval_time: 15m
        alertname: StrettoKvCacheThrashing
        exp_alerts:
          - exp_labels: {severity: warning, replica: "0"}
            exp_annotations:
              summary: Sequences keep losing their KV. Lower --max-num-seqs, or add memory.
      - eval_time: 15m
        alertname: StrettoCompilesFailing
        exp_alerts:
          - exp_labels: {severity: warning, replica: "0"}
            exp_annotations: {summary: "Compiles time out, crash or find no free compiler."}
