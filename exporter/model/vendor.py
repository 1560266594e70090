"""What a backend says about its vendor. It is plain data, so that no stage runs a backend's code."""

from __future__ import annotations

from msgspec import Struct

from exporter.model.metric import Metric
from exporter.model.rules import Rule


class Peaks(Struct, frozen=True, kw_only=True):
    """One model's dense peaks, in TFLOP/s by precision with the usual one first, and its bandwidth in GB/s.

    `match` is a regular expression that is searched for in `Device.model`, in any letter case. Without it,
    the model must equal `name`. Failing that, a device is looked for in `pci_ids`, such as `1002:74a1`.
    `cores` is in the unit of `Device.cores` and `Partition.cores`. An entry without figures gives no ceilings.
    `tensor_mhz` is the clock that the tensor peaks assume, which turns the pipe's activity into work delivered.
    """

    name: str
    match: str = ""
    pci_ids: tuple[str, ...] = ()
    peak_tflops: dict[str, float] = {}
    mem_bw_gbs: float | None = None
    cores: int | None = None
    tensor_mhz: float | None = None
    source: str = ""
    note: str = ""


class PartialDevices(Struct, frozen=True, kw_only=True):
    """A device plug-in that gives pods parts of devices, and tells the container which in its variables.

    `ids` is a regular expression for the ids that it gives the kubelet, which do not name the device. `devices` holds the
    devices' names with commas between. `memory_mib` has a device's place in that list in its braces.
    """

    ids: str
    devices: str
    memory_mib: str
    compute_percent: str


class Vendor(Struct, frozen=True, kw_only=True):
    """Set as `facts` on a backend's class. docs/reference/backend-api.md has an example of each field."""

    # The `vendor` of its devices, and how people write it.
    name: str
    display_name: str = ""
    ceilings: tuple[Peaks, ...] = ()
    # A sentence for each precision in `ceilings` whose name does not explain itself.
    precisions: dict[str, str] = {}
    # A regular expression for the models and architectures that read as busy whenever a process has them open.
    # Doing nothing, they are `idle` and never `stalled`.
    busy_while_idle: str = ""
    # Its own gauges that show the share of time busy. The verdict takes the highest of these and utilization.
    busy_ratios: tuple[Metric, ...] = ()
    # Its gauges for the share of the cores that have work, over the whole time. They tell small kernels and waits from work.
    core_ratios: tuple[Metric, ...] = ()
    # By a regular expression for a model that gives no power limit: the most watts that it draws while it only waits, scaled to
    # its highest clock.
    waiting_watts: dict[str, float] = {}
    # Health rules, besides those for every vendor.
    rules: tuple[Rule, ...] = ()

    # Regular expressions for the scheduler ids and device nodes that are not among a device's own names.
    # The group `device` is one of those names, and the optional group `partition` is a partition's id.
    # Where the name is spelled differently, give a pair: the expression, and a template such as `card\1`.
    id_forms: tuple[str | tuple[str, str], ...] = ()
    # A regular expression for its Kubernetes resources and DRA drivers. An id of theirs that matches no
    # device is reported.
    resources: str = ""
    # A regular expression for the pods that claim devices through DRA only to watch them. They hold nothing.
    monitor_pods: str = ""
    partial_devices: PartialDevices | None = None
    # The name of a process that runs the work of others, so that the driver cannot tell whose it is.
    work_server: str = ""
    # How the paths of its device nodes begin, for nodes that `id_forms` describes.
    node_prefixes: tuple[str, ...] = ()
    # The variable in which a container is given partitions that have no device node.
    partition_variable: str = ""
    # True if the reader yields `PID_HOLDS`, so that nobody's open files need to be searched.
    lists_processes: bool = False
    # Gauges of which one changes whenever a process starts to use an idle device.
    signs_of_use: tuple[Metric, ...] = ()

    # The variables that limit a program to some devices, in the order in which they apply. Of a group, the first that is set.
    visible_variables: tuple[tuple[str, ...], ...] = ()
    # By a regular expression for the model: each smaller partition's title, share of the device and GB, the smallest first.
    partition_sizes: dict[str, tuple[tuple[str, float, float], ...]] = {}
    # Files that `capture` masks whole, by name. A device's `uuid` and `serial` are masked wherever they are.
    identifying_files: tuple[str, ...] = ()
    # Regular expressions for identifiers within other files, by file name. The first group is masked.
    identifying_text: dict[str, str] = {}
    # A regular expression for the part of a line of the kernel's log that names a process. It is never published.
    process_in_log: str = ""
    # For `evidence`: a regular expression whose group is the code of an error in a line of the log, what such errors are
    # called, and the titles of the `extras` that the vendor's support asks for.
    error_in_log: str = ""
    error_name: str = "Error"
    extras_for_support: dict[str, str] = {}

    # The title and the purpose of each `block` of `BLOCK_BUSY`.
    blocks: dict[str, tuple[str, str]] = {}
