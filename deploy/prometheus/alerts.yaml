groups:
  - name: accel-exporter.alerts
    rules:
      - alert: AcceleratorLost
        expr: accel_device_state{state="lost"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} has fallen off the bus."
          runbook_url: docs/runbook.md#acceleratorlost

      - alert: AcceleratorHung
        expr: accel_device_state{state="hung"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} does not answer."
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
        expr: increase(accel_ecc_errors_total{type="uncorrected"}[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} had an uncorrected ECC error."
          runbook_url: docs/runbook.md#acceleratoruncorrectedecc

      - alert: AcceleratorDeferredEcc
        expr: increase(accel_ecc_errors_total{type="deferred"}[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} found corrupted memory that nothing has used yet."
          runbook_url: docs/runbook.md#acceleratordeferredecc

      # A code's series starts at 1, which increase() does not see.
      - alert: AcceleratorFatalXid
        expr: |
          increase(accel_nvidia_xid_errors_total{code=~"48|62|64|74|79|95|119|120|140"}[30m]) > 0
            or
          (accel_nvidia_xid_errors_total{code=~"48|62|64|74|79|95|119|120|140"}
            unless last_over_time(accel_nvidia_xid_errors_total[1h] offset 30m))
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} reported XID {{ $labels.code }}."
          runbook_url: docs/runbook.md#acceleratorfatalxid

      - alert: AcceleratorThermalThrottling
        expr: rate(accel_throttled_seconds_total{reason="thermal"}[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} is slowed by heat most of the time."
          runbook_url: docs/runbook.md#acceleratorthermalthrottling

      # An idle card may narrow its link to save power.
      - alert: AcceleratorPcieLinkNarrowed
        expr: |
          accel_pcie_lanes < accel_pcie_max_lanes
            and on (instance, vendor, device)
          (rate(accel_busy_seconds_total[5m]) > 0.5 or accel_roofline_used_ratio{ceiling="transfer"} > 0.5)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} works on only {{ $value }} PCIe lanes."
          runbook_url: docs/runbook.md#acceleratorpcielinknarrowed

      - alert: AcceleratorAllocatedButIdle
        expr: |
          accel_allocation_info
            and on (instance, vendor, device, partition)
          rate(accel_busy_seconds_total[10m]) < 0.02
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} has been held and idle for an hour."
          runbook_url: docs/runbook.md#acceleratorallocatedbutidle

      - alert: AccelExporterStalled
        expr: rate(accel_exporter_polls_total[5m]) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The exporter on {{ $labels.instance }} has stopped polling."
          runbook_url: docs/runbook.md#accelexporterstalled

      - alert: AccelExporterDown
        expr: up == 0 and on (job, instance) last_over_time(accel_exporter_build_info[6h])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The exporter on {{ $labels.instance }} cannot be scraped."
          runbook_url: docs/runbook.md#accelexporterdown
