apiVersion: 1
providers:
  - {name: accel-exporter, type: file, options: {path: /dashboards}}
