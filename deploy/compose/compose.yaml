# The demo with Prometheus and Grafana: scripts/package --format tar && docker compose -f deploy/compose/compose.yaml up
# Grafana is at http://localhost:3000, without a login; every port is on loopback only.
name: accel-exporter-demo
services:
  exporter:
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    command: [--demo, --web.listen-address=:9455]
    ports: ["127.0.0.1:9455:9455"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus:/etc/prometheus/rules:ro
  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/fleet.json
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/accel.yaml:ro
      - ../grafana/dashboards:/dashboards:ro
