# The receiver of an OpenTelemetry Collector on the node. Add it to a metrics pipeline.
receivers:
  prometheus:
    config:
      scrape_configs:
        - job_name: accel-exporter
          scrape_interval: 15s
          static_configs:
            - targets: ["127.0.0.1:9455"]
              # Every node has the same target, so each needs its own name here.
              labels: {instance: NODE}
