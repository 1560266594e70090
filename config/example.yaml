# Every key, with its default. None is required.
# Check a file with `accel-exporter check-config FILE`; SIGHUP reloads it.
# A relative path starts at this file's folder.

poll:
  interval: 5s # 10ms to 1h. A bare number is seconds.
  timeout: 2s # A device that takes longer is `hung`.

web: # Changing these needs a restart.
  listen_address: # Default :9455, or 127.0.0.1:9455 with --demo.
  config_file: # TLS and basic auth; see docs/security.md.

path:
  rootfs: / # Where the host's /sys, /proc, /dev and /var are. Changing it needs a restart.

log:
  level: info # debug, info, warn or error
  format: logfmt # or json

backends:
  enabled: all # or a list: [amd, furiosa, gaudi, host, intel, jetson, neuron, nvidia, rebellions, tenstorrent, tpu]
  disabled: [] # Taken out of those. A backend that is installed later then still runs.
  amd:
    sample_rate: 20 # Samples of the perf blocks per second; 0 turns sampling off.
    sample_above: 0.05 # A card less busy than this is not sampled.
    blocks: all # or a list such as [GRBM, SPI, TA]; see docs/reference/amd-blocks.md.
    counters: false # Read event counters through ROCm. docs/amd-blocks.md says what that costs.
    events: [] # More counters to publish, such as [TCP_TOTAL_CACHE_ACCESSES, MfmaUtil].
    rocm_path: /opt/rocm # Not under path.rootfs.
    pause_file: /run/lock/accel-exporter.pause # Under path.rootfs. Nothing is counted while it exists.
    extras: [] # What only other exporters' series need. `compat` sets it, also for nvidia.
  tpu:
    address: 127.0.0.1:8431 # The metrics service of the workload's runtime.

# Shell patterns, matched against the PCI address, vendor, name, model and UUID.
devices:
  include: [] # Empty means all.
  exclude: [] # For example [intel, "0000:c1:*"]

metrics:
  preset: full # lean keeps only what the alerts, the report and the main panels need; see docs/reference/metrics.md.
  # Shell patterns, matched against family names.
  include: [] # Empty means all. With the lean preset, these are added to it.
  exclude: [] # For example ["accel_link_*"]

labels: {} # Added to every series, for example {rack: r12}.

compat: [] # amd, dcgm, furiosa; see docs/migrating.md.
compat_counters: # dcgm-exporter's CSV file. Only its fields are then published.
compat_fields: [] # The same as a list, such as [DCGM_FI_DEV_GPU_TEMP].
compat_prefix: "" # In front of the names of --compat amd, such as amd_.

health: # See docs/health.md.
  expect: # The number of devices that the node must have: 8, or by vendor, {nvidia: 8}.
  findings: {} # Other levels: failed, degraded or off. For example {pcie_narrow: failed, ecc_storm: off}
  remember: 1h # How long a degraded finding lasts after its event, or after its last evidence.
  network: true # Judge the RDMA ports, if there are any.
  kernel_log: null # /dev/kmsg is read where it may be. With true, not being able to is a problem; false turns it off.

state:
  directory: # Where findings and accounts outlast a restart. docs/state.md gives the default.

usage:
  token_file: # With it, the daemon serves its usage records to `collect`. See docs/ledger.md.

workloads:
  kubelet: true # Ask the kubelet, if the socket's folder exists.
  kubelet_socket: /var/lib/kubelet/pod-resources/kubelet.sock # Under path.rootfs.
  monitors: [] # Pods whose DRA claims only watch the devices, such as "monitoring/agent-*".
  processes: true # Find the processes that use each device, and their pods, containers and jobs.
  process_names: false # Add `process` to workloads outside pods and jobs.
  users: false # Add `user` to workloads outside pods.
  limit: 500 # The most pairs of a workload and a device or partition that have series, about 15 each.
  linger: 6m # How long a holder's counters stay after it has left.
  slurm: true # Read the prolog's records, if their folder exists, and the job mapping folder.
  slurm_records: /run/accel-exporter/jobs # Under path.rootfs.
  slurm_record_lifetime: 14d # A record that has not been renewed for this long is ignored, unless its job has a process.
  job_mapping_directory: # dcgm-exporter's HPC job mapping folder, under path.rootfs.

sidecar:
  pod: # namespace/name: report only this pod's devices; see docs/kubernetes.md.

work:
  directory: # A folder of work meters; see docs/roofline.md.

roofline:
  stalled_after: 90s # How long a busy device must do nothing to be `stalled`.
  profile: # A file from `accel-exporter calibrate`, published as the host's ceilings.
  models: {} # Ceilings by model name or pattern, over the built-in ones. For example:
  #   "AMD Radeon RX 7900*": {peak_tflops: {fp16: 123}, mem_bw_gbs: 960, cores: 96}
