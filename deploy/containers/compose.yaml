# MODEL=Qwen/Qwen3-0.6B docker compose -f deploy/containers/compose.yaml up
# Ports are published on loopback only. Set STRETTO_API_KEY before you open the server's.
name: stretto

services:
  stretto:
    build:
      context: ../..
      dockerfile: deploy/containers/Dockerfile
    image: stretto
    command: ["--model", "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    environment: [HF_TOKEN, STRETTO_API_KEY]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/home/stretto/.cache"]
    init: true
    shm_size: 2gb  # for NCCL
    stop_grace_period: 45s  # beyond --shutdown-timeout
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"  # as a viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/traffic.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../monitoring/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
