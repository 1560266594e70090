"""Health rules, as plain data. `stages/health` applies them, and docs/reference/findings.md lists them.

In a condition's `says`, which becomes the evidence, `{value}` is the number that was seen and `{label}` is the
first label of its series. `labels` are values of that label, and none means a family without labels.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from exporter.model.metric import Metric

# A rate is the gain of a counter within this time, as in DCGM's health watches.
WINDOW_SECONDS = 60
SHOW_HEALTH = "accel-exporter health"


class _Condition(Struct, frozen=True, tag=True):
    """The tag lets a rule be sent to another process."""


class InState(_Condition, frozen=True):
    """The device is in a state, for a reason in which the regular expression `saying` is found.

    Where the device has given the gauge `disproved_by`, only a 1 there shows that the state is over.
    """

    state: str
    saying: str = ""
    disproved_by: Metric | None = None


class LostReadings(_Condition, frozen=True):
    """The exporter has seen readings stop by which it checked the device.

    A problem in which the regular expression `unless` is found is the exporter's own, and not the device's.
    """

    unless: str


class LeftoverMemory(_Condition, frozen=True):
    """A job has ended, and more than `share` of the device's memory has stayed in use outside any job."""

    share: float


class LostDriver(_Condition, frozen=True):
    """The device has worked in this machine, and now has no driver that can run it."""


class Exceeds(_Condition, frozen=True):
    """A gauge stands above the gauge `limit` with the same label. A throttle reason among `excuses` says as much."""

    metric: Metric
    says: str
    limit: Metric
    labels: tuple[str, ...] = ()
    excuses: tuple[str, ...] = ()


class Reads(_Condition, frozen=True):
    """A gauge or a counter stands above a value. If it is a sum, `parts` is the family that is added up."""

    metric: Metric
    says: str
    labels: tuple[str, ...] = ()
    above: float = 0
    parts: Metric | None = None
    # The driver gives the whole family in one answer, and leaves out of it what does not apply.
    in_one_answer: bool = False


class Gains(_Condition, frozen=True):
    """Counters together gain more than `above` within a minute. Without `above`, any gain is an event."""

    metric: Metric
    says: str
    labels: tuple[str, ...] = ()
    above: float | None = None
    # Multiplies `above` by the bits that the PCIe link can carry in a minute.
    per_pcie_bit: bool = False
    # A family that has the same counts by place, such as by link, and then by `metric`'s label. The evidence names them.
    by_place: Metric | None = None


class Occurs(_Condition, frozen=True):
    """A `records_events` counter has had an event. The gauge `watched` is given while events would be noticed."""

    metric: Metric
    says: str
    labels: tuple[str, ...] = ()
    watched: Metric | None = None


class Logged(_Condition, frozen=True):
    """A line of the kernel's log matches `pattern`, and no later one matches `until`. That is an event.

    The group `device` of each regular expression is the start of a PCI address. A line without one is about
    the node, and ends the event on every device.
    """

    pattern: str
    until: str = ""

    @property
    def names_device(self) -> bool:
        return "(?P<device>" in self.pattern


class FallsShort(_Condition, frozen=True):
    """Under load, a gauge is below `share` of `limit`, which is another gauge or a number.

    `says` has `{value}` and `{limit}` in `unit`s. A throttle reason among `excuses` explains the shortfall.
    """

    metric: Metric
    says: str
    labels: tuple[str, ...] = ()
    limit: Metric | None = None
    fixed_limit: float = 0
    share: float = 1
    unit: float = 1
    excuses: tuple[str, ...] = ()
    # Load is half of the time busy, and this share of the power limit if the device has one.
    least_power: float = 0
    # A gauge that explains the shortfall while it is 1.
    unless: Metric | None = None
    # While this gauge is 1, the limit is also at least that of the other devices of the model.
    by_peers_while: Metric | None = None
    # False for a gauge that an idle device leaves out.
    given_when_idle: bool = True


class LinksDown(_Condition, frozen=True):
    """A link is down that was up, or that another device of the same model has up.

    So is any link that is down beside one that is up, on this device or another of its model, except on models that
    match `optional`.
    """

    optional: str = ".*"


Condition = (
    InState
    | LostDriver
    | LostReadings
    | LeftoverMemory
    | Exceeds
    | Reads
    | Gains
    | Occurs
    | Logged
    | FallsShort
    | LinksDown
)


class Case(Struct, frozen=True):
    """Another action and advice, for evidence in which the regular expression `saying` is found."""

    saying: str
    action: str
    advice: str


class Rule(Struct, frozen=True, kw_only=True):
    """A finding, in force while any condition in `when` holds. A vendor's rule replaces a common one by name."""

    name: str
    level: Literal["degraded", "failed"]
    # One word for what to do, the same in full, and a command that is safe to paste. `{device}` is the device's id.
    action: str
    advice: str
    command: str = SHOW_HEALTH
    cases: tuple[Case, ...] = ()
    when: tuple[Condition, ...]
    # For the manual: the conditions in words, and where they come from.
    meaning: str = ""
    source: str = ""
    # The seconds for which it must hold. One that `flickers` must hold more often than not, and ends as slowly.
    wait: float = 0
    flickers: bool = False
    # A single look or a fresh one usually decides without the wait. Neither does for a rule that is about lasting.
    must_last: bool = False
    # It is not listed beside another failed finding of the device, which says more.
    is_last_resort: bool = False
    # For this many seconds after the machine booted, the condition only makes the device `unknown`.
    boot_grace: float = 0
    # A regular expression for the models that it applies to.
    models: str = ""
    # An event ends when the device is reset, and when `repaired` is first seen or begins again to hold.
    ends_at_reset: bool = True
    repaired: Reads | None = None
    # An event that says that the device cannot be used also ends when the device is read after it.
    ends_when_read: bool = False
    # Whether a failure that comes back after resets or reboots shows bad hardware, and a regular expression whose
    # group tells, in the evidence, one way of failing from another.
    escalates: bool = True
    code: str = ""
