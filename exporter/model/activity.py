"""What one job does on one device now, beside its own past. `usage/diagnosis.py` puts a job's devices together."""

from __future__ import annotations

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

Text = Annotated[str, Meta(max_length=1024)]
Time = Annotated[float, Meta(ge=0, le=1e11)]
# A job is slow below this share of its usual pace.
SLOWER = 0.85
# No pause is taken for a checkpoint or an evaluation for longer than this.
LONGEST_PAUSE = 1800

STATES = {
    "working": "It does work.",
    "pausing": "It has done nothing for less than `roofline.stalled_after`.",
    "stalled": "It has read as busy and done nothing for longer.",
    "idle": "It has had no kernel for longer.",
    "transferring": "It has no kernel, while its processes read or write, its memory fills, or PCIe carries data.",
    "starting": "It has not worked yet in its first ten minutes, and its processes use a CPU.",
    "resting": "It has had no kernel for as long before, and then went on.",
    "unused": "The job has never worked on it, and holds none of its memory.",
    "unknown": "It cannot be read, or gives no utilization.",
}


class Sign(Struct, frozen=True, omit_defaults=True):
    """Something that may hold a job up, from a time on the wall clock. `detail` is a port, a finding or a cause."""

    name: Text
    since: Time
    detail: Text = ""
    evidence: Text = ""


class Activity(Struct, frozen=True, omit_defaults=True):
    """`since` is when its work or its pause began, on the wall clock.

    `pace` is its recent work as a share of its usual, by MFU or else by power. A sign of a port is on a job's first device only.
    """

    state: Text
    since: Time
    rank: int | None = None
    pace: float | None = None
    slow_since: Time | None = None
    signs: tuple[Sign, ...] = ()

    @property
    def is_ordinary(self) -> bool:
        return self.state == "working" and not self.signs and self.slow_since is None


class SignKind(NamedTuple):
    """A `proof` or a `hint` tells of a hang, and a proof also outweighs the signs of a checkpoint.

    A `brake` makes a job slow by itself, and a `clue` only explains one that is slower than it was. One that `needs_contrast`
    says nothing if most of a job's devices have it.
    """

    weight: Literal["proof", "hint", "brake", "clue"]
    meaning: str
    advice: str
    needs_contrast: bool = False


_PORT = "Look at the port with accel-exporter health on that node, and at its cable."
_CARD = "Run accel-exporter health on that node."
_STACKS = "Read its log, and see its line with accel-exporter why --stacks."
# fmt: off
# The strongest come first. The names of those that are a port's begin with `port_`.
SIGNS = {
    "failed": SignKind("proof", "it failed, or cannot be read", f"{_CARD} Restart the job without it."),
    "exited": SignKind("proof", "its process has ended", "Read that rank's log, and look in dmesg for the OOM killer.", True),
    "stopped": SignKind("proof", "its process is stopped", "Find who stopped it, or continue it with kill -CONT.", True),
    "port_down": SignKind("proof", "the port went down", f"{_PORT} Restart the job without that node."),
    "silent": SignKind("hint", "the node does not answer", "See whether it is up. If not, restart the job without it."),
    "port_dropped": SignKind("hint", "the port went down and came back", _PORT),
    "faulted": SignKind("hint", "it had a fault as the job stopped", _CARD),
    "idle": SignKind("hint", "it has no kernel, while the others spin", _STACKS, True),
    "spins_alone": SignKind("hint", "it spins, while the others do not", _STACKS, True),
    "hot": SignKind("brake", "heat or its supply holds its clocks down", _CARD),
    "capped": SignKind("brake", "a limit holds its clocks down", "Lift the limit, unless it is meant.", True),
    "low_clock": SignKind("brake", "its clock is low", _CARD, True),
    "port_lost": SignKind("brake", "the port carried the job's traffic, and is down", _PORT),
    "port_slow": SignKind("brake", "the port carries the job's traffic at a lowered rate", _PORT),
    "host": SignKind("brake", "its host keeps it waiting", "See the cause's row in docs/reference/verdicts.md."),
    "port_quiet": SignKind("clue", "the port has stopped carrying traffic", _PORT),
    "port_fault": SignKind("clue", "the port has a fault", _PORT),
    "finding": SignKind("clue", "it had a fault as the job slowed down", _CARD),
    "less_busy": SignKind("clue", "it is less busy than it was", _STACKS, True),
    "works_harder": SignKind("clue", "it draws its usual power, while its neighbours wait", _STACKS, True),
}
# fmt: on
