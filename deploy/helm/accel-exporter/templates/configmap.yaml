apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "accel.metadata" (dict "root" . "suffix" "") | nindent 2 }}
data:
  config.yaml: |
    {{- include "accel.config" . | nindent 4 }}
