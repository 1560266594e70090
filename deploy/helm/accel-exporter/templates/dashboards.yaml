{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "accel.metadata" (dict "root" $ "suffix" (base $path | trimSuffix ".json" | printf "-%s") "labels" $.Values.dashboards.labels) | nindent 2 }}
data:
  accel-{{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
