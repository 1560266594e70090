{{- if (.Values.healthService).enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "accel.metadata" (dict "root" . "suffix" "-health") | nindent 2 }}
spec:
  # A pod that asks gets the exporter of its own node, or no answer.
  internalTrafficPolicy: Local
  selector:
    {{- include "accel.selector" . | nindent 4 }}
  ports:
    # The ServiceMonitor scrapes only a port that is named `metrics`.
    - {name: health, port: {{ .Values.port }}, targetPort: metrics}
{{- end }}
