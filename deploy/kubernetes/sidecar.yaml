# A workload with accel-exporter beside it, reporting only this pod's devices. Needs Kubernetes 1.29.
# Replace the `workload` container with yours. docs/kubernetes.md gives each vendor's limits.
apiVersion: v1
kind: Pod
metadata:
  name: workload-with-accel-exporter
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9455"
    # The sidecar's configuration file. It has no device nodes, so it cannot sample AMD's perf blocks.
    accel-exporter/config: "backends: {disabled: [host], amd: {sample_rate: 0}}"
spec:
  # The sidecar learns which devices are this pod's from the other containers' /dev, through /proc.
  # That takes a shared process namespace, and one user and group for both.
  shareProcessNamespace: true
  automountServiceAccountToken: false
  # For NVIDIA: runtimeClassName: nvidia, and the two variables below.
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 1000
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: accel-exporter
      image: accel-exporter:0.4.0
      restartPolicy: Always
      env:
        - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: ACCEL_EXPORTER_SIDECAR_POD, value: $(POD_NAMESPACE)/$(POD_NAME)}
        - {name: ACCEL_EXPORTER_CONFIG_FILE, value: /etc/accel-exporter/config.yaml}
        - {name: STATE_DIRECTORY, value: /var/lib/accel-exporter}
        # - {name: NVIDIA_VISIBLE_DEVICES, value: all}
        # - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
      ports:
        - {name: accel-metrics, containerPort: 9455}
      # No readiness probe, which could take the workload out of its Service. No startup probe, for which the
      # workload would wait; this one leaves time for a slow start instead.
      livenessProbe:
        httpGet: {path: /-/healthy, port: accel-metrics}
        initialDelaySeconds: 120
        timeoutSeconds: 5
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits: {memory: 160Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: accel-config, mountPath: /etc/accel-exporter, readOnly: true}
        - {name: accel-state, mountPath: /var/lib/accel-exporter}
  volumes:
    - name: accel-config
      downwardAPI:
        items: [{path: config.yaml, fieldRef: {fieldPath: "metadata.annotations['accel-exporter/config']"}}]
    - {name: accel-state, emptyDir: {}}
  containers:
    - name: workload
      image: debian:stable-slim
      command: [sleep, infinity]
      resources:
        limits:
          amd.com/gpu: 1
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
