{{- with .Values.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "accel.metadata" (dict "root" $ "suffix" "" "labels" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "accel.selector" $ | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .interval }}
      # `namespace`, `pod` and `container` are the workloads', never the exporter's own.
      honorLabels: true
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {action: labeldrop, regex: "namespace|pod|container|service|endpoint"}
      {{- with .endpoint }}{{ toYaml . | nindent 6 }}{{ end }}
{{- end }}
{{- end }}
