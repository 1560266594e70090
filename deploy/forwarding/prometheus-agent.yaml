# For a node that Prometheus cannot reach. docs/fleet.md has the commands.
global:
  scrape_interval: 15s
scrape_configs:
  - job_name: accel-exporter
    static_configs:
      - targets: ["127.0.0.1:9455"]
        # Every node has the same target, so each needs its own name here.
        labels: {instance: NODE}
remote_write:
  - url: http://prometheus:9090/api/v1/write
