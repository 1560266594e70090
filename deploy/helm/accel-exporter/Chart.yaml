apiVersion: v2
name: accel-exporter
description: One Prometheus exporter for every accelerator on a node
version: 0.4.0
appVersion: 0.4.0
