global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One target for each server, however many replicas it has. /metrics needs no API key.
  - job_name: stretto
    static_configs:
      - targets: ["stretto:8000"]
