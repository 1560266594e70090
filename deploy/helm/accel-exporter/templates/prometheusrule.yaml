{{- with .Values.prometheusRule }}
{{- if .enabled }}
{{- $docs := printf "%s/runbook.md" (trimSuffix "/" (.docsUrl | default "docs")) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "accel.metadata" (dict "root" $ "suffix" "" "labels" .labels) | nindent 2 }}
spec:
  groups:
    {{- range $path, $_ := $.Files.Glob "files/rules/*.yaml" }}
    {{- ($.Files.Get $path | replace "docs/runbook.md" $docs | fromYaml).groups | toYaml | nindent 4 }}
    {{- end }}
{{- end }}
{{- end }}
