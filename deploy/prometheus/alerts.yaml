# The exporter decides what is a fault; docs/reference/findings.md has its rules. These alerts pass its findings on.
# None fires for a node that is in maintenance.
# deploy/alertmanager/alertmanager.yaml makes one notification of those that one incident fires.
groups:
  - name: accel-exporter.alerts
    rules:
      - alert: AcceleratorLost
        expr: accel_device_finding{finding="lost"} unless on (instance) accel_node_maintenance == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} {{ if eq $labels.action \"reseat\" }}has been missing since the boot{{ else }}has fallen off the bus{{ end }}."
          description: &finding >-
            Action: {{ $labels.action }}.
            {{- with $labels.serial }} Serial number: {{ . }}.{{ end }}
            {{- with $labels.hit }} It hit {{ . }}.{{ end }}
            {{- with $labels.command }} On the node, run: {{ . }}{{ end }}
          runbook_url: docs/runbook.md#acceleratorlost

      - alert: AcceleratorHung
        expr: accel_device_finding{finding="hung"} unless on (instance) accel_node_maintenance == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} does not answer."
          description: *finding
          runbook_url: docs/runbook.md#acceleratorhung

      - alert: AcceleratorWithoutDriver
        expr: accel_device_state{state="no_driver"} == 1 unless on (instance) accel_node_maintenance == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} has no working driver."
          runbook_url: docs/runbook.md#acceleratorwithoutdriver

      - alert: AcceleratorUnreadable
        expr: accel_device_state{state=~"error|denied"} == 1 unless on (instance) accel_node_maintenance == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} cannot be read: {{ $labels.state }}."
          runbook_url: docs/runbook.md#acceleratorunreadable

      - alert: AcceleratorUncorrectedEcc
        expr: accel_device_finding{finding="uncorrected_ecc"} unless on (instance) accel_node_maintenance == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} had an uncorrected ECC error."
          description: *finding
          runbook_url: docs/runbook.md#acceleratoruncorrectedecc

      - alert: AcceleratorDeferredEcc
        expr: accel_device_finding{finding="deferred_ecc"} unless on (instance) accel_node_maintenance == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} found corrupted memory that nothing has used yet."
          description: *finding
          runbook_url: docs/runbook.md#acceleratordeferredecc

      - alert: AcceleratorFatalXid
        expr: accel_device_finding{finding=~"xid_reset|xid_reboot"} unless on (instance) accel_node_maintenance == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} reported an XID that needs a {{ $labels.action }}."
          description: *finding
          runbook_url: docs/runbook.md#acceleratorfatalxid

      - alert: AcceleratorThermalThrottling
        expr: accel_device_finding{finding="thermal_throttling"} unless on (instance) accel_node_maintenance == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} is slowed by heat most of the time."
          description: *finding
          runbook_url: docs/runbook.md#acceleratorthermalthrottling

      - alert: AcceleratorPcieLinkNarrowed
        expr: accel_device_finding{finding="pcie_narrow"} unless on (instance) accel_node_maintenance == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} works on fewer PCIe lanes than it should."
          description: *finding
          runbook_url: docs/runbook.md#acceleratorpcielinknarrowed

      - alert: AcceleratorNetworkDown
        expr: accel_node_finding{finding="network_down"} unless on (instance) accel_node_maintenance == 1
        labels: {severity: critical}
        annotations:
          summary: "An RDMA port of {{ $labels.instance }} is down: {{ or $labels.port \"fewer are active than expected\" }}."
          description: *finding
          runbook_url: docs/runbook.md#acceleratornetworkdown
      - alert: AcceleratorNetworkDegraded
        expr: accel_node_finding{finding=~"network_flapping|network_slow|network_errors|network_member_down|network_pcie_narrow"} unless on (instance) accel_node_maintenance == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The RDMA port {{ $labels.port }} of {{ $labels.instance }} has the finding {{ $labels.finding }}."
          description: *finding
          runbook_url: docs/runbook.md#acceleratornetworkdegraded
      # These two take every finding that has no alert of its own above.
      - alert: AcceleratorFailed
        expr: |
          (
            accel_device_finding{level="failed", finding!~"lost|hung|uncorrected_ecc|xid_reset|xid_reboot"}
              or
            accel_node_finding{level="failed", finding!="network_down"}
          ) unless on (instance) accel_node_maintenance == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} should take no new work: {{ $labels.finding }} {{ $labels.device }}"
          description: *finding
          runbook_url: docs/runbook.md#acceleratorfailed

      - alert: AcceleratorDegraded
        expr: |
          (
            accel_device_finding{level="degraded", finding!~"deferred_ecc|thermal_throttling|pcie_narrow"}
              or
            accel_node_finding{level="degraded", finding!~"network_flapping|network_slow|network_errors|network_member_down|network_pcie_narrow"}
          ) unless on (instance) accel_node_maintenance == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can work, and someone should look: {{ $labels.finding }} {{ $labels.device }}"
          description: *finding
          runbook_url: docs/runbook.md#acceleratordegraded

      - alert: AcceleratorNodeUnknown
        expr: |
          accel_node_health{level="unknown"}
            unless on (instance) (accel_node_maintenance == 1 or accel_node_without_accelerators == 1)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "It is not known whether {{ $labels.instance }} is well."
          description: "A fault would go unseen. On the node, run: accel-exporter health, and then: accel-exporter doctor"
          runbook_url: docs/runbook.md#acceleratornodeunknown

      # One alert for each job, whose pods are known by their names; and one for each device that no job or pod holds.
      # Unless a device, process or port has failed, a checkpoint, a start or an evaluation raises none. docs/hung-jobs.md has the rules.
      - alert: AcceleratorStalled
        expr: |
          (
            count by (cluster, namespace, pod, slurm_job, pbs_job, lsf_job) (label_replace(
              (accel_allocation_info unless on (pod, slurm_job, pbs_job, lsf_job) vector(0))
                and on (instance, vendor, device, partition) accel_bottleneck{kind="stalled"}
                unless on (instance) accel_node_maintenance == 1,
              "pod", "$1-*", "pod", "(.+?)(?:-(?:master|worker|launcher))?-[0-9]+(?:-[0-9]+)?(?:-[a-z0-9]{5})?"))
            unless
            count by (cluster, namespace, pod, slurm_job, pbs_job, lsf_job) (label_replace(
              accel_job_state_since_timestamp_seconds{state=~"transferring|starting|resting"}
                or
              accel_job_state_since_timestamp_seconds{state="working"}
                and on (cluster, namespace, slurm_job, pbs_job, lsf_job) (
                  count by (cluster, namespace, slurm_job, pbs_job, lsf_job) (accel_job_state_since_timestamp_seconds{state="stalled"} > time() - 1800)
                    >=
                  count by (cluster, namespace, slurm_job, pbs_job, lsf_job) (accel_job_state_since_timestamp_seconds{state="working"})
                ),
              "pod", "$1-*", "pod", "(.+?)(?:-(?:master|worker|launcher))?-[0-9]+(?:-[0-9]+)?(?:-[a-z0-9]{5})?"))
          )
          or
          count by (cluster, namespace, pod, slurm_job, pbs_job, lsf_job) (label_replace(
            accel_job_state_since_timestamp_seconds{state="stalled"}
              and on (cluster, namespace, slurm_job, pbs_job, lsf_job) accel_job_sign_since_timestamp_seconds{sign=~"failed|exited|stopped|port_down"}
              unless on (instance) accel_node_maintenance == 1,
            "pod", "$1-*", "pod", "(.+?)(?:-(?:master|worker|launcher))?-[0-9]+(?:-[0-9]+)?(?:-[a-z0-9]{5})?"))
          or
          (
            accel_bottleneck{kind="stalled"}
              unless on (instance, vendor, device, partition) (accel_allocation_info unless on (pod, slurm_job, pbs_job, lsf_job) vector(0))
              unless on (instance) accel_node_maintenance == 1
          )
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if $labels.device }}{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} reads as busy and does nothing.
            {{- else }}{{ with or $labels.slurm_job $labels.pbs_job $labels.lsf_job }}Job {{ . }}{{ else }}Pod {{ $labels.namespace }}/{{ $labels.pod }}{{ end }}
            hangs: {{ $value }} of its devices read as busy and do nothing.{{ end }}
          description: >-
            {{- if $labels.device }}On the node, run: accel-exporter top --once{{ else }}
            {{- $job := printf "cluster=%q,namespace=%q,pod=~%q,slurm_job=%q,pbs_job=%q,lsf_job=%q" $labels.cluster $labels.namespace (reReplaceAll "[*]" ".*" $labels.pod) $labels.slurm_job $labels.pbs_job $labels.lsf_job }}
            {{- $signs := "accel_job_sign_since_timestamp_seconds{JOB,sign=~%q}" }}
            {{- $few := "(%[1]s and on () count(%[1]s) <= count(accel_job_state_since_timestamp_seconds{JOB,state!='unused'}) / 2)" }}
            {{- $last := "max_over_time(accel_workload_counted_until_timestamp_seconds{JOB}[6h]) and on (since) min_over_time(accel_workload_share_ratio{JOB}[6h]) > 0 unless on (since) accel_workload_share_ratio{JOB}" }}
            {{- $silent := printf "label_replace(max by (instance) (%s) > scalar(min(accel_job_state_since_timestamp_seconds{JOB,state!='working'})) - 1800, 'sign', 'silent', '', '')" $last }}
            {{- $ordered := printf "%s or on () %s or on () %s or on () %s or on () %s or on () %s or on () %s or on () %s" (printf $signs "failed") (printf $few (printf $signs "exited")) (printf $few (printf $signs "stopped")) (printf $signs "port_down") $silent (printf $signs "port_dropped") (printf $signs "faulted") (printf $few (printf $signs "idle")) }}
            {{- range query (reReplaceAll "JOB" $job (printf "bottomk(1, %s)" $ordered)) }}Suspect:
            {{ if match "^port" .Labels.sign }}port {{ .Labels.detail }} on {{ else if .Labels.device }}{{ with .Labels.rank }}rank {{ . }}, {{ end }}{{ .Labels.device }} on {{ end }}
            {{- .Labels.instance }} ({{ .Labels.sign }}), since {{ .Value | humanizeTimestamp }}.
            {{- else }}Nobody stands out.{{ end }}
            Run: accel-exporter why {{ with or $labels.slurm_job $labels.pbs_job $labels.lsf_job }}--job {{ . }}{{ else }}--namespace {{ $labels.namespace }} --pod '{{ $labels.pod }}'{{ end }} --stacks{{ end }}
          runbook_url: docs/runbook.md#acceleratorstalled

      # A job of an hour or more, whose MFU has been 10% or more. A Deployment's pods are left out, since their load comes and goes.
      # The 70% is that of the straggler detection in NVIDIA/nvidia-resiliency-ext at d8686d9.
      - alert: AcceleratorJobSlow
        expr: |
          (
            avg by (cluster, namespace, pod, slurm_job, pbs_job, lsf_job) (label_replace(
              (
                rate(accel_workload_compute_delivered_seconds_total[5m]) / (rate(accel_workload_allocated_seconds_total[5m]) > 0)
              ) / (
                accel_workload_compute_delivered_seconds_total{pod!~".+-[bcdfghjklmnpqrstvwxz2456789]{5,10}-[a-z0-9]{5}"} offset 15m
                  / (accel_workload_allocated_seconds_total offset 15m > 3600) > 0.1
              )
                unless on (pod, slurm_job, pbs_job, lsf_job) vector(0)
                unless on (instance) accel_node_maintenance == 1,
              "pod", "$1-*", "pod", "(.+?)(?:-(?:master|worker|launcher))?-[0-9]+(?:-[0-9]+)?(?:-[a-z0-9]{5})?")) < 0.7
          )
          unless on (cluster, namespace, slurm_job, pbs_job, lsf_job) accel_job_state_since_timestamp_seconds{state=~"stalled|transferring"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ with or $labels.slurm_job $labels.pbs_job $labels.lsf_job }}Job {{ . }}{{ else }}Pod {{ $labels.namespace }}/{{ $labels.pod }}{{ end }}
            has fallen to {{ $value | humanizePercentage }} of its usual MFU.
          description: >-
            Run: accel-exporter why {{ with or $labels.slurm_job $labels.pbs_job $labels.lsf_job }}--job {{ . }}{{ else }}--namespace {{ $labels.namespace }} --pod '{{ $labels.pod }}'{{ end }}
          runbook_url: docs/runbook.md#acceleratorjobslow

      - alert: AcceleratorAllocatedButIdle
        expr: |
          (
            accel_allocation_info{unit=""}
              and on (instance, vendor, device, partition)
            rate(accel_busy_seconds_total[10m]) < 0.02
          ) unless on (instance) accel_node_maintenance == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.vendor }} {{ $labels.device }} on {{ $labels.instance }} has been held and idle for an hour."
          description: >-
            {{ with $labels.pod }}Pod {{ $labels.namespace }}/{{ . }} holds it.{{ end }}
            {{- with or $labels.slurm_job $labels.pbs_job $labels.lsf_job }}Job {{ . }} holds it.{{ end }}
            On the node, run: accel-exporter top --once
          runbook_url: docs/runbook.md#acceleratorallocatedbutidle

      - alert: AccelExporterStalled
        expr: rate(accel_exporter_polls_total[5m]) == 0 unless on (instance) last_over_time(accel_node_maintenance_end_timestamp_seconds[7d]) > time()
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The exporter on {{ $labels.instance }} has stopped polling."
          runbook_url: docs/runbook.md#accelexporterstalled

      - alert: AccelExporterStateTrouble
        expr: accel_exporter_backend_up{backend="state"} == 0 unless on (instance) accel_node_maintenance == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The exporter on {{ $labels.instance }} cannot use its state folder."
          description: "A restart may forget findings and accounts. On the node, run: accel-exporter doctor"
          runbook_url: docs/runbook.md#accelexporterstatetrouble
      - alert: AccelExporterDown
        expr: |
          (
            up{job=~".*accel-exporter.*"} == 0
              or
            (up == 0 and on (job, instance) last_over_time(accel_exporter_build_info[6h]))
          ) unless on (instance) last_over_time(accel_node_maintenance_end_timestamp_seconds[7d]) > time()
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The exporter on {{ $labels.instance }} cannot be scraped."
          # The holders that the node had in the minute of its last scrape.
          description: >-
            {{- $seen := printf "max_over_time(timestamp(accel_allocation_info{instance=%q})[6h:15s])" $labels.instance }}
            {{- $last := printf "max(max_over_time(timestamp(up{instance=%q} == 1)[6h:15s]))" $labels.instance }}
            {{- $holders := printf "group by (namespace, pod, slurm_job, pbs_job, lsf_job) (%s > scalar(%s) - 60)" $seen $last }}
            {{- range query $holders | sortByLabel "slurm_job" | sortByLabel "pod" }}
            {{- if .Labels.pod }}It had pod {{ .Labels.namespace }}/{{ .Labels.pod }}. {{ end }}
            {{- with or .Labels.slurm_job .Labels.pbs_job .Labels.lsf_job }}It had job {{ . }}. {{ end }}
            {{- end }}If the node runs, run on it: accel-exporter doctor
          runbook_url: docs/runbook.md#accelexporterdown
