"""The metric families that any vendor can have. A vendor's own are in `families.py` of its folder."""

from __future__ import annotations

from exporter.model.metric import Metric

# The families of this file, by their heading in docs/reference/metrics.md.
SECTIONS: dict[str, list[Metric]] = {}


def _section(title: str) -> str:
    SECTIONS[title] = []
    return title


def _metric(name: str, help: str, *labels: str, accumulated: bool = False) -> Metric:
    """Defines a family in the latest section."""
    section = next(reversed(SECTIONS))
    metric = Metric(name, help, *labels, section=section, accumulated=accumulated)
    SECTIONS[section].append(metric)
    return metric


# fmt: off
_section("Identity and state")
DEVICE_INFO = _metric(
    "accel_device_info", "The device's identity. Always 1.",
    "name", "model", "architecture", "uuid", "serial", "driver_version", "firmware_version", "numa_node",
    "gpu_id", "simulated")
DEVICE_UP = _metric("accel_device_up", "1 when the device is ok, suspended or handed to a virtual machine, else 0.")
DEVICE_STATE = _metric("accel_device_state", "1 for the state that the device is in, 0 for the others.", "state")
PARTITION_INFO = _metric("accel_partition_info", "A partition of the device. Always 1.", "profile")

_section("Health")
FINDING = ("finding", "level", "action", "serial", "hit", "command")
DEVICE_HEALTH = _metric(
    "accel_device_health", "1 for healthy, degraded, failed or unknown; other levels have no series.", "level")
DEVICE_FINDING = _metric("accel_device_finding", "1 for each fault of the device that is in force.", *FINDING)
NODE_HEALTH = _metric("accel_node_health", "1 for the level of the node as a whole.", "level")
NODE_FINDING = _metric("accel_node_finding", "1 for each fault in force that is of no one device.", *FINDING, "port")
PORT_HEALTH = _metric(
    "accel_network_port_health", "1 for an RDMA port's level, or for unused if it is down and has not been in use.",
    "port", "pci_address", "link_layer", "level")
MAINTENANCE = _metric("accel_node_maintenance", "1 while the node is in maintenance; otherwise there is no series.")
MAINTENANCE_END = _metric(
    "accel_node_maintenance_end_timestamp_seconds", "When the maintenance ends or ended. It stays for a day after that.")
NO_ACCELERATOR = _metric(
    "accel_node_without_accelerators", "1 if no device was found or is remembered, and the PCI bus shows none.")

_section("Network ports")
PORT_BYTES = _metric(
    "accel_network_port_bytes_total", "Traffic on an RDMA port. rx is into the node.", "port", "direction")
PORT_ERRORS = _metric(
    "accel_network_port_errors_total", "An RDMA port's errors, by the driver's name for the counter.", "port", "type")

ACTIVITY = _section("Activity")
UTILIZATION = _metric("accel_utilization_ratio", "Share of time with work running.")
UTILIZATION_IS_BOUND = _metric(
    "accel_utilization_is_upper_bound", "1 when utilization is time awake, which is more than time busy.")
UTILIZATION_IS_ESTIMATE = _metric(
    "accel_utilization_is_estimate", "1 when utilization is worked out from power, and is not time busy.")
BUSY_SECONDS = _metric(
    "accel_busy_seconds_total", "Time with work running, summed over polls.",
    accumulated=True)
VIDEO_BUSY = _metric("accel_video_busy_ratio", "Share of time that a video engine was busy.", "engine")
PE_CYCLES = _metric(
    "accel_pe_cycles_total", "Cycles of a processing element while it was allocated.", "pe",
    accumulated=True)
PE_BUSY_CYCLES = _metric(
    "accel_pe_busy_cycles_total", "Cycles that a processing element spent on tasks.", "pe",
    accumulated=True)
PE_UTILIZATION = _metric("accel_pe_utilization_ratio", "Share of cycles spent on tasks since the last poll.", "pe")
PE_OCCUPIED = _metric("accel_pe_occupied", "1 while a process holds the processing element.", "pe")
PE_CLOCK = _metric("accel_pe_clock_hertz", "Clock of a processing element.", "pe")
BLOCK_BUSY = _metric("accel_block_busy_ratio", "Share of samples in which a hardware block was busy.", "block")
BLOCK_BUSY_SECONDS = _metric(
    "accel_block_busy_seconds_total", "Time that a hardware block was busy while sampled.", "block",
    accumulated=True)
BLOCK_EVENTS = _metric(
    "accel_block_events_total", "Events that a hardware block counted, scaled to the whole time.",
    "block", "event")
BLOCK_EVENT_VALUE = _metric(
    "accel_block_event_value", "A counter that does not add up over time, such as a percentage: its mean.",
    "block", "event")
BLOCK_EVENT_COVERAGE = _metric(
    "accel_block_event_coverage_ratio", "Share of time in which an event was counted.", "block", "event")
FLOP = _metric("accel_flop_total", "Operations that the device counted.", "precision")
PIPE_ACTIVE = _metric("accel_pipe_active_ratio", "Share of time that an arithmetic pipe was working.", "pipe")

MEMORY = _section("Memory")
MEMORY_USED = _metric("accel_memory_used_bytes", "The device's own memory in use.")
MEMORY_TOTAL = _metric("accel_memory_total_bytes", "Size of the device's own memory.")
MEMORY_SHARED = _metric(
    "accel_memory_shared", "1 when the device has no memory of its own, and the figures are the host's.")
MEMORY_RESERVED = _metric("accel_memory_reserved_bytes", "Memory kept by the driver and firmware; not counted as used.")
MEMORY_BUSY = _metric("accel_memory_busy_ratio", "Share of time that the memory controller was busy.")
MEMORY_BANDWIDTH = _metric("accel_memory_bandwidth_ratio", "Memory traffic, as a share of the peak bandwidth.")
MEMORY_TRAFFIC = _metric(
    "accel_memory_traffic_bytes_total", "Bytes that the L2 cache read from memory or wrote to it.", "direction")
CACHE_HITS = _metric("accel_cache_hit_ratio", "Share of a cache's requests that it could serve.", "cache")

HEAT_AND_POWER = _section("Heat, power and clocks")
TEMPERATURE = _metric("accel_temperature_celsius", "Temperature. The main die sensor is chip.", "sensor")
TEMPERATURE_LIMIT = _metric("accel_temperature_limit_celsius", "The driver's limit for a sensor.", "sensor")
POWER = _metric("accel_power_watts", "Power drawn. On an APU or a Jetson it includes the CPU.")
POWER_LIMIT = _metric("accel_power_limit_watts", "The power limit in force.")
POWER_DEFAULT_LIMIT = _metric("accel_power_default_limit_watts", "The power limit that the device starts with.")
ENERGY = _metric(
    "accel_energy_joules_total", "Energy used: the device's counter, or power summed over polls.",
    accumulated=True)
CLOCK = _metric("accel_clock_hertz", "Current clock.", "domain")
CLOCK_MAX = _metric("accel_clock_max_hertz", "The highest clock.", "domain")
VOLTAGE = _metric("accel_voltage_volts", "Supply voltage.", "rail")
CURRENT = _metric("accel_current_amperes", "Supply current.", "rail")
FAN_SPEED = _metric("accel_fan_speed_rpm", "Fan speed in revolutions per minute.", "fan")
FAN_DUTY = _metric("accel_fan_duty_ratio", "The fan's set speed, as a share of full speed.", "fan")
THROTTLED = _metric("accel_throttled", "1 while clocks are held down for a reason.", "reason")
THROTTLED_SECONDS = _metric(
    "accel_throttled_seconds_total",
    "Time with clocks held down: the device's counter, or summed over polls.", "reason", accumulated=True)

LINKS = _section("Links")
PCIE_WIDTH = _metric("accel_pcie_lanes", "Lanes that the PCIe link runs on.")
PCIE_MAX_WIDTH = _metric("accel_pcie_max_lanes", "Lanes that card and slot allow.")
PCIE_SPEED = _metric("accel_pcie_transfers_per_second", "Signalling rate of each lane.")
PCIE_MAX_SPEED = _metric("accel_pcie_max_transfers_per_second", "The rate that card and slot allow.")
PCIE_BYTES = _metric(
    "accel_pcie_bytes_total",
    "Traffic on the host link. rx is into the device; AMD gives only both.", "direction", accumulated=True)
PCIE_THROUGHPUT = _metric(
    "accel_pcie_throughput_bytes_per_second",
    "Traffic on the host link at the last poll.", "direction")
PCIE_ERRORS = _metric(
    "accel_pcie_errors_total", "Replays and other errors on the host link.", "type",
    accumulated=True)
PCIE_AER_ERRORS = _metric(
    "accel_pcie_aer_errors_total", "Errors that the kernel's AER counted for the device.", "severity")
PCIE_SHARED_FATAL = _metric(
    "accel_pcie_shared_port_fatal_errors_total",
    "Fatal AER errors of any device below the root port, where the device shares that port.")
LINK_BYTES = _metric(
    "accel_link_bytes_total", "Traffic on an NVLink or XGMI link.", "direction", "link",
    accumulated=True)
LINK_CAPACITY = _metric("accel_link_capacity_bytes_per_second", "What each such link carries in one direction.")
LINK_UP = _metric("accel_link_up", "1 while the link is active.", "link")
LINK_ERRORS = _metric("accel_link_errors_total", "Errors on all of the device's links.", "type")

FAULT_COUNTS = _section("Errors")
ECC_ERRORS = _metric("accel_ecc_errors_total", "ECC errors: corrected, uncorrected or deferred.", "type")
ECC_BLOCK_ERRORS = _metric("accel_ecc_block_errors_total", "ECC errors in one hardware block.", "block", "type")
RETIRED_PAGES = _metric("accel_retired_pages", "Bad memory pages: retired, pending or failed to retire.", "status")

_section("Workloads")
HOLDER = (
    "namespace", "pod", "container", "slurm_job", "user", "process",
    "account", "slurm_partition", "pbs_job", "lsf_job", "unit")
ALLOCATION = _metric("accel_allocation_info", "Who holds the device or partition. Always 1.", *HOLDER)
WORKLOAD_BUSY_SECONDS = _metric("accel_workload_busy_seconds_total", "Device time measured for a workload.", *HOLDER)
WORKLOAD_MEMORY = _metric("accel_workload_memory_used_bytes", "Device memory measured for a workload.", *HOLDER)
JOB = ("namespace", "pod", "slurm_job", "pbs_job", "lsf_job")
JOB_STATE = _metric(
    "accel_job_state_since_timestamp_seconds", "When a job's work or pause on the device began.", *JOB, "state", "rank")
JOB_SIGN = _metric(
    "accel_job_sign_since_timestamp_seconds", "When something began that may hold the job up.", *JOB, "sign", "detail", "rank")
JOB_PACE = _metric("accel_job_pace_ratio", "A job's recent MFU, or else power, as a share of its usual.", *JOB)
JOB_SLOW = _metric("accel_job_slow_since_timestamp_seconds", "When its pace fell; absent while it has not.", *JOB)

_section("Holders' accounts")
ACCOUNT = (*HOLDER, "since")
WORKLOAD_ALLOCATED = _metric("accel_workload_allocated_seconds_total", "Whole-device seconds held.", *ACCOUNT)
WORKLOAD_ACTIVITY = _metric(
    "accel_workload_activity_seconds_total",
    "Whole-device seconds that are known to have been busy, and idle.", *ACCOUNT, "activity")
WORKLOAD_ENERGY = _metric("accel_workload_energy_joules_total", "Its share of the device's energy.", *ACCOUNT)
WORKLOAD_DELIVERED = _metric(
    "accel_workload_compute_delivered_seconds_total",
    "The whole-device seconds that its arithmetic would take at the data sheet's peak.", *ACCOUNT)
WORKLOAD_VERDICT = _metric(
    "accel_workload_bottleneck_seconds_total", "Whole-device seconds held under each verdict.", *ACCOUNT, "kind")
WORKLOAD_PEAK_MEMORY = _metric("accel_workload_memory_peak_bytes", "The most memory that it used at a poll.", *ACCOUNT)
WORKLOAD_CYCLES = _metric(
    "accel_workload_busy_cycles_total",
    "Its busy whole-device seconds, each times the core clock.", *ACCOUNT)
WORKLOAD_MEMORY_CYCLES = _metric(
    "accel_workload_busy_memory_cycles_total", "The same, each times the memory clock.", *ACCOUNT)
WORKLOAD_CAUSE = _metric(
    "accel_workload_bottleneck_reason_seconds_total",
    "Whole-device seconds held while the host or small kernels kept the device waiting, by cause.", *ACCOUNT, "reason")
WORKLOAD_THROTTLED = _metric(
    "accel_workload_throttled_seconds_total",
    "Whole-device seconds held down, other than by the default power limit.", *ACCOUNT, "reason")
WORKLOAD_LINK_ERRORS = _metric(
    "accel_workload_link_errors_total", "The device's link errors and PCIe replays meanwhile.", *ACCOUNT)
WORKLOAD_FINDING = _metric(
    "accel_workload_finding_seconds_total", "Whole-device seconds held under a health finding.",
    *ACCOUNT, "finding", "level")
WORKLOAD_SHARE = _metric(
    "accel_workload_share_ratio", "Its share of the device now; 0 once it has left.", *ACCOUNT, "gpu_id", "model")
WORKLOAD_SINCE = _metric("accel_workload_counted_since_timestamp_seconds", "The label since, as a number.", *ACCOUNT)
WORKLOAD_UNTIL = _metric(
    "accel_workload_counted_until_timestamp_seconds", "The end of the time that is counted.", *ACCOUNT, "simulated")
WORKLOAD_METER = _metric("accel_workload_meter_start_joules", "The device's own energy counter at since.", *ACCOUNT)
WORKLOAD_RESUMED = _metric(
    "accel_workload_resumed", "1 if it held the device before since, for a time that is not known.", *ACCOUNT)
WORKLOAD_UNMETERED = _metric(
    "accel_workload_unmetered_seconds_total", "Whole-device seconds held that its energy leaves out.", *ACCOUNT)
WORKLOAD_JOB = _metric(
    "accel_workload_job_info", "A Slurm job's name and array. Always 1.", *ACCOUNT, "job_name", "array_job", "array_task")
UNBILLED = _metric(
    "accel_unbilled_seconds_total",
    "Whole-device seconds that were not free and are in no account: failed, maintenance, limit, unknown_holder or unknown_share.",
    "since", "cause")
UNBILLED_UNTIL = _metric(
    "accel_unbilled_counted_until_timestamp_seconds", "The end of the time that is counted.", "since", "cause")

_section("Roofline")
PEAK_FLOPS = _metric(
    "accel_roofline_peak_flops",
    "Dense peak in operations per second.", "precision")
PEAK_BANDWIDTH = _metric("accel_roofline_memory_bytes_per_second", "Peak memory bandwidth.")
RIDGE = _metric(
    "accel_roofline_ridge_flop_per_byte",
    "The least intensity that can reach the peak.", "precision")
CEILING_USED = _metric(
    "accel_roofline_used_ratio",
    "Smoothed share of the compute, memory or transfer ceiling in use.", "ceiling")
BOTTLENECK = _metric("accel_bottleneck", "1 for what holds the device back; other kinds have no series.", "kind")
BOTTLENECK_REASON = _metric(
    "accel_bottleneck_reason",
    "1 for each cause of the verdict throttled, and for each way in which the host or small kernels hold it back.", "reason")
DELIVERED = _metric("accel_compute_delivered_ratio", "Arithmetic done, as a share of the data sheet's peak.")
DELIVERED_SECONDS = _metric(
    "accel_compute_delivered_seconds_total", "The time that the arithmetic would take at that peak.")

_section("Work meters")
WORK_MATMULS = _metric("accel_work_matmuls_retired_total", "Matmul instructions retired.", "run")
WORK_INSTRUCTIONS = _metric("accel_work_tensix_instructions_total", "Tensix instructions run.", "run")
WORK_NOC_TRANSACTIONS = _metric("accel_work_noc_transactions_total", "NoC transactions.", "run")
WORK_NOC_BYTES = _metric("accel_work_noc_bytes_total", "Bytes moved on the NoC.", "run")
WORK_FLOP = _metric("accel_work_flop_total", "Operations. A Tensix matmul counts each fidelity phase.", "run")
WORK_BYTES = _metric("accel_work_bytes_total", "Bytes moved, from a plain meter.", "run")
WORK_INTENSITY = _metric("accel_work_intensity_flop_per_byte", "Operations per byte moved.", "run")
WORK_STALLS = _metric("accel_work_stalls_total", "Simulated stalls on a source.", "run", "source")
WORK_FILE_ERRORS = _metric("accel_work_file_errors", "Files now invalid, half-written or refused.")

_section("Host")
HOST_CPU = _metric("accel_host_cpu_seconds_total", "CPU time of all cores together.", "mode",
    accumulated=True)
HOST_MEMORY_TOTAL = _metric("accel_host_memory_total_bytes", "The host's memory.")
HOST_MEMORY_AVAILABLE = _metric("accel_host_memory_available_bytes", "Memory that programs can get.")
HOST_PEAK_FLOPS = _metric("accel_roofline_host_peak_flops", "The CPU's fp32 peak, from the profile.")
HOST_PEAK_BANDWIDTH = _metric(
    "accel_roofline_host_memory_bytes_per_second", "The host's memory bandwidth, from the profile.")

_section("The exporter")
BUILD_INFO = _metric("accel_exporter_build_info", "The exporter's version. Always 1.", "version")
BOOT_INFO = _metric(
    "accel_exporter_boot_info", "Always 1. Two exporters with one boot are on one machine, and count the same holders.", "boot")
POLLS = _metric("accel_exporter_polls_total", "Polls completed.")
CONFIG_OK = _metric("accel_exporter_config_last_reload_successful", "0 while a bad reload is unmended.")
BACKEND_UP = _metric("accel_exporter_backend_up", "1 when the backend runs.", "backend")
POLL_DURATION = _metric(
    "accel_exporter_poll_duration_seconds", "Time that the backend's last readings took.", "backend")
LAST_SUCCESS = _metric("accel_exporter_last_success_timestamp_seconds", "When every device last answered.", "backend")
ERRORS = _metric("accel_exporter_errors_total", "Failed discoveries and readings.", "backend")
RESTARTS = _metric("accel_exporter_restarts_total", "Child processes started after the first.", "backend")
WORKLOADS_DROPPED = _metric("accel_exporter_workloads_dropped", "Workload rows left out at the cap.")
PROCESS_CPU = _metric("process_cpu_seconds_total", "CPU time of the main process.")
PROCESS_RESIDENT = _metric("process_resident_memory_bytes", "Resident memory of the main process.")
PROCESS_FDS = _metric("process_open_fds", "Open file descriptors of the main process.")
PROCESS_START = _metric("process_start_time_seconds", "When the main process started.")
OWN = frozenset(SECTIONS["The exporter"])
# fmt: on

# Far outside what a working chip can be. Firmware that has no value gives such numbers as 511 or 65,535.
for _heat in (TEMPERATURE, TEMPERATURE_LIMIT):
    _heat.lowest, _heat.highest = -100, 250
for _amount in (POWER, POWER_LIMIT, CLOCK, MEMORY_USED, MEMORY_TOTAL, FAN_SPEED):
    _amount.lowest = 0
# This project's choice: over ten times the 1,200 W of a GB200, the highest limit in tests/stages/test_real_readings.py.
POWER.highest = POWER_LIMIT.highest = 15_000

# What a driver knows of each process. The workloads stage sums these; no PID is published.
PID_HOLDS = Metric("pid_holds", "1 while the process has the device open.", "pid", internal=True)
PID_MEMORY = Metric("pid_memory_bytes", "Device memory that the process holds.", "pid", internal=True)
PID_BUSY = Metric("pid_busy_ratio", "The process's share of time since the last poll.", "pid", internal=True)
# For the verdict.
FULLEST_LINK = Metric("fullest_link", "Bytes per second in the busiest direction of any link.", internal=True)
TRAFFIC = Metric(
    "traffic", "Bytes per second on the fullest link or port, over the last polls.", "path", internal=True
)
SILENT = Metric("silent", "1 while the device reads as busy and does nothing.", internal=True)
CORES_ACTIVE = Metric(
    "cores_active", "The share of the SMs that had work, over the last polls.", internal=True
)
PCIE_SAMPLE = Metric(
    "pcie_sample", "Bytes per second on the host link, just now.", "direction", internal=True
)
UNUSED = Metric(
    "unused", "1 for a partition without utilization that is known to have no process.", internal=True
)
# For other exporters' series. A backend gives these when its option `extras` asks for them.
EXTRA = Metric("extra", "A figure that has no family of its own.", "name", internal=True)
EXTRA_TEXT = Metric("extra_text", "Always 1.", "name", "text", internal=True)
# For the accounts.
ENERGY_METER = Metric("energy_meter", "The device's own energy counter, in joules.", internal=True)
# For the health rules.
LINKS_OFF = Metric(
    "links_off",
    "1 while the device's mode turns its links off, as MIG does; 0 in its other mode.",
    internal=True,
)
SIGN_OF_LIFE = Metric(
    "sign_of_life", "1 once the firmware has shown that it runs, and 0 until then.", internal=True
)
EXCUSED = Metric(
    "excused",
    "1 while the driver shows why a reading is absent. An empty family or label stands for all.",
    "family",
    "label",
    internal=True,
)
SLOT_HIDDEN = Metric("slot_hidden", "1 when the PCIe limits are only the best seen so far.", internal=True)
CLOCK_IDLING = Metric(
    "clock_idling", "1 while the driver gives idleness as the reason for a low clock.", internal=True
)
SLOWEST_DIE = Metric(
    "slowest_die", "The lowest clock among the dies that have work, in hertz.", internal=True
)
# For the shares of the ceilings.
FLOP_RATE = Metric("flop_rate", "Operations per second.", "precision", internal=True)
MEMORY_TRAFFIC_RATE = Metric("memory_traffic_rate", "Bytes per second.", "direction", internal=True)

# A device that gives only the gauge gets the counter, summed over polls.
TOTAL_OF = {
    UTILIZATION: BUSY_SECONDS,
    BLOCK_BUSY: BLOCK_BUSY_SECONDS,
    POWER: ENERGY,
    THROTTLED: THROTTLED_SECONDS,
    PCIE_THROUGHPUT: PCIE_BYTES,
}
# A device that gives only the counter gets the gauge, as the rate between two polls.
RATE_OF = {ENERGY: POWER, PCIE_BYTES: PCIE_THROUGHPUT}

# A device at a ceiling meets these limits as a matter of course. Any other reason is a fault in itself.
ORDINARY_LIMITS = frozenset(("power", "current", "other"))
THROTTLE_REASONS = {
    "thermal": "A temperature limit.",
    "power": "The power limit, set by an operator or by the board.",
    "supply": "Only as a verdict's reason, beside `power`: the driver reports a power limit that the device is far from.",
    "current": "A limit on the supply current.",
    "hardware": "A protection in hardware: an external power brake, or a forced low clock.",
    "clock_limit": "A clock cap that someone set.",
    "governor": "The driver's power-saving governor.",
    "bus": "A limit on the device's internal bus.",
    "sync": "Kept in step with a slower device.",
    "other": "The device is throttled and does not say why in a portable way.",
}
