apiVersion: 1
providers:
  - name: Stretto
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
