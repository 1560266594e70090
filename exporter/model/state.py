"""What outlives the process. These structs are the stored format, version 1: docs/reference/formats.md describes it.

A field may be added if it has a default. Any other change needs a new version and a migration. Times that end
in `_at` are on the monotonic clock, and mean something only within one boot; the others are on the wall clock.
"""

from __future__ import annotations

from msgspec import Struct, field
from msgspec.structs import replace

from exporter.model.usage_record import UsageRecord

# What `health --clear` calls the findings that are about no one device.
NODE_NAME = "node"


class _Record(Struct, frozen=True, omit_defaults=True):
    pass


class MachineRecord(_Record, frozen=True):
    """`facts` tell one machine from another. `unknown_reason` says what could not be loaded in this boot."""

    boot_id: str = ""
    facts: dict[str, tuple[str, ...]] = {}
    unknown_reason: str = field(name="doubt", default="")
    kernel: str = ""
    # The CRC-32 of each part's JSON, and of this part's without them. `daemon/state/folder.py` sets and checks them.
    checksums: dict[str, int] = {}


class DeviceRecord(_Record, frozen=True):
    """A device that has worked in this machine. `this_boot` says that it was seen since the last reboot.

    One that was `passed_through` to a guest may be without a driver until it works here again.
    """

    backend: str
    vendor: str
    id: str
    pci_address: str = ""
    pci_id: str = ""
    name: str = ""
    model: str = ""
    uuid: str = ""
    serial: str = ""
    driver_version: str = ""
    firmware_version: str = ""
    aliases: tuple[str, ...] = ()
    this_boot: bool = False
    passed_through: bool = False


class RuleRecord(_Record, frozen=True):
    """One rule on one device. It has `evidence` while its finding is in force.

    Events up to `ended_at` are over. `counts` are the last values of the counters whose gain is an event.
    """

    evidence: str = ""
    since: float | None = None
    affected_holders: str = field(name="hit", default="")
    event_at: float | None = None
    ended_at: float | None = None
    repaired: bool | None = None
    counts: dict[str, float] = {}


class HealthRecord(_Record, frozen=True):
    """`binding` and `energy` show a reset that happened while no exporter ran.

    `inputs` are the readings by which the device has been checked, with this `software` and with its links on or off.
    `stopped_inputs` are those of them that the exporter saw stop.
    """

    vendor: str
    id: str
    serial: str = ""
    links: tuple[str, ...] = ()
    binding: int = 0
    energy: float | None = None
    rules: dict[str, RuleRecord] = {}
    uuid: str = ""
    pci_id: str = ""
    inputs: tuple[str, ...] = ()
    stopped_inputs: tuple[str, ...] = ()
    software: tuple[str, str] = ("", "")
    links_off: bool | None = None


class FaultRecord(_Record, frozen=True):
    """A finding that a device has had. `reset` says that a reset or a reboot has followed it."""

    finding: str
    level: str
    since: float
    evidence: str
    code: str = ""
    reset: bool = False


class PortRecord(_Record, frozen=True):
    """An RDMA port that has been in use. `rate` and `gid` are its best, and `members` those that its bond has had.

    One that was `cleared` is not compared with its peers. The inputs are as in `HealthRecord`.
    """

    key: str
    name: str
    pci_address: str = ""
    removable: bool = False
    rate: float | None = None
    cleared: bool = False
    drops_at: tuple[float, ...] = ()
    counts: dict[str, int] = {}
    findings: dict[str, RuleRecord] = {}
    gid: str = ""
    members: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    stopped_inputs: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, self.name.rpartition("/")[0], self.pci_address


class WorkRecord(_Record, frozen=True):
    """One run of the work meters: what was published, and what its files held then."""

    totals: dict[str, int]
    sums: dict[str, int]
    files: int


class AccountRecord(_Record, frozen=True):
    """One holder on one device. `values` has each series' family, its labels after `since`, and its value.

    `until` is the end of the time that is counted, and `meter` the device's own energy counter then.
    """

    vendor: str
    id: str
    holder: dict[str, str]
    since: str
    until: float
    share: float
    values: list[tuple[str, tuple[str, ...], float]]
    partition: str = ""
    cause: str = ""
    size: float = 1
    claimed: bool = False
    start: float | None = None
    busy: float | None = None
    meter: float | None = None
    ended: bool = False
    scraped: bool = False
    scraped_seconds: float = 0


class AccountsRecord(_Record, frozen=True):
    """Every job that ended before `until` is counted. `until_at` is that time, and is absent after a reboot.

    If it is `behind`, the daemon that wrote it may have gone on to serve more than it could store. The `unlisted` accounts have
    no series. Slurm's records were read `jobs_lag` seconds before `until`. `recorded` says that the usage records have all that
    the accounts have.
    """

    until: float
    until_at: float | None = None
    accounts: tuple[AccountRecord, ...] = ()
    behind: bool = False
    unlisted: tuple[AccountRecord, ...] = ()
    jobs_lag: float = 0
    recorded: bool = False


class RecordsState(_Record, frozen=True):
    """The usage records that are not in `usage.db`: the open ones, and the last of the `closed_count` that the daemon has closed.

    They are stored in one step with the accounts, so that a daemon that is killed neither loses nor doubles any time.
    """

    open: tuple[UsageRecord, ...] = ()
    closed: tuple[UsageRecord, ...] = ()
    closed_count: int = 0


class StoredState(_Record, frozen=True):
    """Each part is stored by itself. `None` is a part that nobody has given."""

    machine: MachineRecord | None = None
    devices: tuple[DeviceRecord, ...] | None = None
    health: tuple[HealthRecord, ...] | None = None
    # By serial number, oldest first.
    faults: dict[str, tuple[FaultRecord, ...]] | None = None
    ports: tuple[PortRecord, ...] | None = None
    # The keys of the ports that have been seen and are not in use.
    spare_ports: tuple[str, ...] | None = None
    work: dict[str, WorkRecord] | None = None
    accounts: AccountsRecord | None = None
    records: RecordsState | None = None

    def after_reboot(self) -> StoredState:
        return replace(
            self,
            devices=tuple(replace(one, this_boot=False) for one in self.devices or ()),
            health=tuple(
                replace(one, binding=0, energy=None, rules={}, stopped_inputs=()) for one in self.health or ()
            ),
            ports=tuple(
                replace(one, drops_at=(), counts={}, findings={}, stopped_inputs=())
                for one in self.ports or ()
            ),
            accounts=self.accounts and replace(self.accounts, until_at=None),
            faults={serial: after_reset(faults) for serial, faults in (self.faults or {}).items()},
        )

    def with_another_kernel(self) -> StoredState:
        """Its drivers may give other readings."""
        return replace(
            self,
            health=tuple(replace(one, inputs=()) for one in self.health or ()),
            ports=tuple(replace(one, inputs=()) for one in self.ports or ()),
        )

    def on_another_machine(self) -> StoredState:
        """A card takes its faults along, the work meters are files on the same disk, and a record names its node."""
        return StoredState(faults=self.after_reboot().faults, work=self.work, records=self.records)


def after_reset(faults: tuple[FaultRecord, ...]) -> tuple[FaultRecord, ...]:
    return tuple(replace(fault, reset=True) for fault in faults)


def is_named(name: str, *names: str) -> bool:
    """Whether a name that was given to `health --clear` is one of a device's."""
    return name.lower() in (own.lower() for own in names if own)
