# The exporter decides what is a fault; docs/health.md has its rules. These alerts pass its findings on.
# deploy/alertmanager/alertmanager.yaml makes one notification of those that one incident fires.
groups:
  - name: accel-exporter.alerts
    rules:
      - alert: AcceleratorLost
        expr: accel_device_finding{finding="lost"}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} has fallen off the bus."
          description: &finding >-
            Action: {{ $labels.action }}.
            {{- with $labels.serial }} Serial number: {{ . }}.{{ end }}
            {{- with $labels.hit }} It hit {{ . }}.{{ end }}
            {{- with $labels.command }} On the node, run: {{ . }}{{ end }}
          runbook_url: docs/runbook.md#acceleratorlost

      - alert: AcceleratorHung
        expr: accel_device_finding{finding="hung"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} does not answer."
          description: *finding
          runbook_url: docs/runbook.md#acceleratorhung

      - alert: AcceleratorWithoutDriver
        expr: accel_device_state{state="no_driver"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} has no working driver."
          runbook_url: docs/runbook.md#acceleratorwithoutdriver

      - alert: AcceleratorUnreadable
        expr: accel_device_state{state=~"error|denied"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} cannot be read: {{ $labels.state }}."
          runbook_url: docs/runbook.md#acceleratorunreadable

      - alert: AcceleratorUncorrectedEcc
        expr: accel_device_finding{finding="uncorrected_ecc"}
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} had an uncorrected ECC error."
          description: *finding
          runbook_url: docs/runbook.md#acceleratoruncorrectedecc

      - alert: AcceleratorDeferredEcc
        expr: accel_device_finding{finding="deferred_ecc"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} found corrupted memory that nothing has used yet."
          description: *finding
          runbook_url: docs/runbook.md#acceleratordeferredecc

      - alert: AcceleratorFatalXid
        expr: accel_device_finding{finding=~"xid_reset|xid_reboot"}
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} reported an XID that needs a {{ $labels.action }}."
          description: *finding
          runbook_url: docs/runbook.md#acceleratorfatalxid

      - alert: AcceleratorThermalThrottling
        expr: accel_device_finding{finding="thermal_throttling"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} is slowed by heat most of the time."
          description: *finding
          runbook_url: docs/runbook.md#acceleratorthermalthrottling

      - alert: AcceleratorPcieLinkNarrowed
        expr: accel_device_finding{finding="pcie_narrow"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} works on fewer PCIe lanes than it should."
          description: *finding
          runbook_url: docs/runbook.md#acceleratorpcielinknarrowed

      - alert: AcceleratorNetworkDown
        expr: accel_node_finding{finding="network_down"}
        labels: {severity: critical}
        annotations:
          summary: "An RDMA port of {{ $labels.instance }} is down: {{ or $labels.port \"fewer are active than expected\" }}."
          description: *finding
          runbook_url: docs/runbook.md#acceleratornetworkdown
      - alert: AcceleratorNetworkDegraded
        expr: accel_node_finding{finding=~"network_flapping|network_slow|network_errors"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The RDMA port {{ $labels.port }} of {{ $labels.instance }} has the finding {{ $labels.finding }}."
          description: *finding
          runbook_url: docs/runbook.md#acceleratornetworkdegraded
      # These two take every finding that has no alert of its own above.
      - alert: AcceleratorFailed
        expr: |
          accel_device_finding{level="failed", finding!~"lost|hung|uncorrected_ecc|xid_reset|xid_reboot"}
            or
          accel_node_finding{level="failed", finding!="network_down"}
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} should take no new work: {{ $labels.finding }} {{ $labels.device }}"
          description: *finding
          runbook_url: docs/runbook.md#acceleratorfailed

      - alert: AcceleratorDegraded
        expr: |
          accel_device_finding{level="degraded", finding!~"deferred_ecc|thermal_throttling|pcie_narrow"}
            or
          accel_node_finding{level="degraded", finding!~"network_flapping|network_slow|network_errors"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can work, and someone should look: {{ $labels.finding }} {{ $labels.device }}"
          description: *finding
          runbook_url: docs/runbook.md#acceleratordegraded

      - alert: AcceleratorStalled
        expr: |
          accel_allocation_info * on (instance, vendor, device, partition) group_left (kind) accel_bottleneck{kind="stalled"}
            or on (instance, vendor, device, partition)
          accel_bottleneck{kind="stalled"}
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} reads as busy and does nothing; its job may hang."
          description: &holder >-
            {{ with $labels.pod }}Pod {{ $labels.namespace }}/{{ . }} holds it.{{ end }}
            {{- with or $labels.slurm_job $labels.pbs_job $labels.lsf_job }}Job {{ . }} holds it.{{ end }}
            On the node, run: accel-exporter top --once
          runbook_url: docs/runbook.md#acceleratorstalled

      - alert: AcceleratorAllocatedButIdle
        expr: |
          accel_allocation_info{unit=""}
            and on (instance, vendor, device, partition)
          rate(accel_busy_seconds_total[10m]) < 0.02
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} has been held and idle for an hour."
          description: *holder
          runbook_url: docs/runbook.md#acceleratorallocatedbutidle

      - alert: AccelExporterStalled
        expr: rate(accel_exporter_polls_total[5m]) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The exporter on {{ $labels.instance }} has stopped polling."
          runbook_url: docs/runbook.md#accelexporterstalled

      - alert: AccelExporterStateTrouble
        expr: accel_exporter_backend_up{backend="state"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The exporter on {{ $labels.instance }} cannot use its state folder."
          description: "A restart may forget findings and accounts. On the node, run: accel-exporter doctor"
          runbook_url: docs/runbook.md#accelexporterstatetrouble
      - alert: AccelExporterDown
        expr: |
          up{job=~".*accel-exporter.*"} == 0
            or
          (up == 0 and on (job, instance) last_over_time(accel_exporter_build_info[6h]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The exporter on {{ $labels.instance }} cannot be scraped."
          runbook_url: docs/runbook.md#accelexporterdown
