"""Prometheus and Grafana files, and the generator of the dashboards."""
