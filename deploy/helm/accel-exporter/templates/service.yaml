apiVersion: v1
kind: Service
metadata:
  {{- include "accel.metadata" (dict "root" . "suffix" "") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "accel.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.port }}, targetPort: metrics}
