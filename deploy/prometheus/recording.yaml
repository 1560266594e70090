# Joins of devices with their holders. A holder is a pod (namespace, pod) or a Slurm job (slurm_job).
groups:
  - name: accel-exporter.recording
    rules:
      # One row for each holder of each device or partition, however many containers it has.
      - record: holder_device:accel_allocation:info
        expr: |
          max without (container, user, process) (accel_allocation_info{pod!=""} or accel_allocation_info{slurm_job!=""})

      # Each row's equal share of its device. The shares of one device add up to 1.
      - record: holder_device:accel_allocation:share
        expr: |
          holder_device:accel_allocation:info
            / on (instance, vendor, device) group_left ()
          count by (instance, vendor, device) (holder_device:accel_allocation:info)

      # What was measured for the holder; failing that, the device's load if nobody else holds it.
      # A holder that shares a device and was not measured has no series.
      - record: holder_device:accel_utilization:ratio_rate5m
        expr: |
          sum without (container, user, process) (rate(accel_workload_busy_seconds_total[5m]))
            and holder_device:accel_allocation:info
          or
          (
            holder_device:accel_allocation:info
              and on (instance, vendor, device, partition)
            count by (instance, vendor, device, partition) (holder_device:accel_allocation:info) == 1
          ) * on (instance, vendor, device, partition) group_left () rate(accel_busy_seconds_total[5m])

      - record: holder:accel_utilization:avg_ratio_rate5m
        expr: avg by (namespace, pod, slurm_job) (holder_device:accel_utilization:ratio_rate5m)

      # Watts. No device measures energy per holder, so a shared device's is split equally and counted once.
      - record: holder:accel_energy_joules:rate5m
        expr: |
          sum by (namespace, pod, slurm_job) (
            holder_device:accel_allocation:share
              * on (instance, vendor, device) group_left ()
            rate(accel_energy_joules_total[5m])
          )
