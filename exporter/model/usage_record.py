"""A usage record: what one holder did on one device or partition between two times, at a constant share.

This is a stored format, version 1, and the body of `/api/v1/usage`.
docs/reference/formats.md describes it. A field may be added if it has a default.
"""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from exporter.model.activity import Activity

VERSION = 1
PATH = "/api/v1/usage"
HOUR = 3600
# The limits keep one node's bad answer out of a fleet's sums.
Text = Annotated[str, Meta(max_length=1024)]
Time = Annotated[float, Meta(ge=-1e11, le=1e11)]
Figure = Annotated[float, Meta(ge=0, le=1e18)]

# Every second of a device is of one of these kinds.
Kind = Literal["held", "free", "failed", "maintenance", "down", "not_counted"]
# The figures that are split by a label are named `verdict:compute`, `cause:cpu`, `throttled:thermal` and `finding:NAME (LEVEL)`.
Figures = dict[str, float]


class JobFacts(Struct, frozen=True, omit_defaults=True):
    """What Slurm said of one run of a job. `restarts` is how often the job had been requeued before it."""

    start: Time | None = None
    end: Time | None = None
    name: Text = ""
    array_job: Text = ""
    array_task: Text = ""
    cluster: Text = ""
    restarts: Annotated[int, Meta(ge=0, le=1 << 31)] | None = None


class Origin(Struct, frozen=True):
    """The machine that writes records. `boot` is another text for each boot of each machine."""

    node: str
    boot: str


class UsageRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`start` is on the node's wall clock. `uptime` is the same moment on its monotonic clock, which also gives `seconds`."""

    id: Text = ""
    node: Text
    cluster: Text = ""
    boot: Text
    vendor: Text
    device: Text
    partition: Text = ""
    gpu_id: Text = ""
    model: Text = ""
    kind: Kind
    holder: dict[Text, Text] = {}
    job: JobFacts | None = None
    start: Time
    uptime: Time
    seconds: Annotated[float, Meta(ge=0, le=HOUR + 1)]
    share: Annotated[float, Meta(ge=0, le=1)]
    figures: dict[Text, Figure] = {}
    peak_memory_bytes: Figure | None = None
    memory_total_bytes: Figure | None = None
    # As it was at the record's end, unless it was ordinary.
    activity: Activity | None = None
    simulated: bool = False
    open: bool = False

    @property
    def end(self) -> float:
        return self.start + self.seconds

    def part(self, uptime: float, seconds: float) -> UsageRecord:
        """Some of its time, with its figures in proportion."""
        figures = scaled(self.figures, seconds / self.seconds)
        start = self.start + uptime - self.uptime
        return replace(self, start=start, uptime=uptime, seconds=seconds, figures=figures)


class Page(Struct, kw_only=True):
    """One answer of the route. Ask again with `cursor` while there is `more`. The last page has the open records.

    `folder` is another text for each state folder, `time` is the node's clock, and `labels` are those of its configuration.
    """

    version: int
    node: Text = ""
    folder: Text
    time: Time
    labels: dict[Text, Text] = {}
    records: list[UsageRecord]
    cursor: Text
    more: bool


def scaled(figures: Figures, factor: float) -> Figures:
    return {name: factor * value for name, value in figures.items()}


def added(first: Figures, second: Figures) -> Figures:
    return first | {name: first.get(name, 0) + value for name, value in second.items()}
