"""Whether a job is hung, slow or fine now, and on what. docs/reference/job-states.md has the rules.

Each daemon gives the state and the signs of its own devices. This only weighs them against each other, so that `why`, `top` and
`report` agree whichever way they came by them.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from exporter.model.activity import LONGEST_PAUSE, SIGNS, SLOWER, Activity, Sign
from exporter.model.verdicts import CAUSES, THROTTLE_ADVICE
from exporter.usage.words import duration, iso_time, moment
from exporter.util.text import counted

# What more than this share of a job's nodes and devices have in common singles nobody out.
FEW = 0.25
_ORDER = {name: place for place, name in enumerate(SIGNS)}
# How Kubeflow, JobSet and indexed Jobs name the pods of one job. deploy/prometheus/alerts.yaml has the same expression.
_OF_ONE_JOB = re.compile(r"(.+?)(?:-(?:master|worker|launcher))?-[0-9]+(?:-[0-9]+)?(?:-[a-z0-9]{5})?")


class Member(Struct, frozen=True, kw_only=True):
    """One device or partition of the job. `address` is that of its node's exporter."""

    address: str
    node: str
    device: str
    gpu_id: str = ""
    activity: Activity


class Silent(Struct, frozen=True, kw_only=True):
    """A node that does not answer. It `is_the_jobs` unless it was only among those that were asked."""

    address: str
    node: str
    why: str = ""
    since: float | None = None
    is_the_jobs: bool = True


class Suspect(Struct, frozen=True, kw_only=True):
    """A node, or one of its devices or ports."""

    sign: str
    address: str
    node: str
    device: str | None = None
    gpu_id: str | None = None
    port: str | None = None
    rank: int | None = None
    since: float | None = None
    evidence: str
    advice: str

    @property
    def title(self) -> str:
        part = (
            f"port {self.port} on "
            if self.port
            else f"GPU {self.gpu_id or self.device} on "
            if self.device
            else ""
        )
        return f"{part}{self.node}" if self.rank is None else f"rank {self.rank}, {part or 'on '}{self.node}"

    @property
    def sentence(self) -> str:
        since = f", since {moment(self.since)}" if self.since else ""
        return f"{self.title}: {self.evidence}{since}."


class Diagnosis(Struct, frozen=True):
    """`since` is on the wall clock. The likeliest suspect comes first."""

    state: Literal["hung", "slow", "fine", "unknown"]
    evidence: str
    since: float | None = None
    suspects: list[Suspect] = []

    def as_fields(self) -> dict[str, object]:
        """For JSON, with times as the other forms have them."""
        suspects = [asdict(one) | {"since": _iso(one.since)} for one in self.suspects]
        return {
            "state": self.state,
            "since": _iso(self.since),
            "evidence": self.evidence,
            "suspects": suspects,
        }

    def sentence(self, subject: str, now: float) -> str:
        """Such as `Job 7 is hung since ... (20 min): ...`."""
        since = f" since {moment(self.since)} ({duration(max(now - self.since, 0))})" if self.since else ""
        state = "may or may not be well" if self.state == "unknown" else f"is {self.state}"
        return f"{subject} {state}{since}: {self.evidence}."


def _iso(time: float | None) -> str | None:
    return None if time is None else iso_time(time)


def pods_of_its_job(pod: str) -> str:
    """A pattern for `--pod`."""
    return f"{match[1]}-*" if (match := _OF_ONE_JOB.fullmatch(pod)) else pod


def diagnose(members: Sequence[Member], silent: Sequence[Silent], now: float) -> Diagnosis:
    used = [one for one in members if one.activity.state != "unused"]
    # A node that the job has long done without is no longer its own.
    paused_at = min((one.activity.since for one in used if one.activity.state != "working"), default=now)
    job = _Job(used, [one for one in silent if (one.since or now) >= paused_at - LONGEST_PAUSE], now)
    if not job.members:
        held = (
            f"it has used none of its {counted(len(members), 'device')}"
            if members
            else "no node that answers has it"
        )
        return Diagnosis("unknown", held)
    found = (
        job.while_stalled()
        if job.states["stalled"]
        else job.while_working()
        if job.states["working"]
        else job.while_idle()
    )
    if found.state == "fine" and (unseen := job.unseen()):
        return Diagnosis("unknown", f"{found.evidence}, but {unseen}")
    return found


class _Job:
    def __init__(self, members: list[Member], silent: Sequence[Silent], now: float) -> None:
        self.members, self._silent, self._now = members, silent, now
        self.states = Counter(one.activity.state for one in members)
        self._sizes = Counter(one.address for one in members)
        self._signs: defaultdict[str, list[tuple[Member, Sign]]] = defaultdict(list)
        for one in members:
            for sign in one.activity.signs:
                self._signs[sign.name].append((one, sign))
            if one.activity.state == "stalled" and self.states["stalled"] <= max(FEW * len(members), 1) < len(
                members
            ):
                self._signs["spins_alone"].append((one, Sign("spins_alone", one.activity.since)))

    def while_stalled(self) -> Diagnosis:
        since, spin = self._since("stalled"), f"{self._count('stalled')} spin and do nothing"
        if self.states["working"] > len(self.members) / 2:
            suspects = [one for one in self._suspects("proof", "hint") if one.sign not in ("idle", "silent")]
            return Diagnosis("slow", f"{spin}, while the others work", since, suspects)
        has_proof = bool(self._suspects("proof"))
        if self.states["working"] and not has_proof:
            if self._now - since < LONGEST_PAUSE:
                return Diagnosis(
                    "fine", f"{self._count('working')} work and the others wait, as in an evaluation", since
                )
            return Diagnosis("unknown", f"{spin}, which is long for an evaluation on the others", since)
        if not has_proof and (excused := self._excused(since)):
            return excused
        return Diagnosis("hung", spin, since, self._suspects("proof", "hint"))

    def while_idle(self) -> Diagnosis:
        """Ranks that wait on the host do not spin, and look like a job between two steps. So only a fault tells a hang."""
        since = min(one.activity.since for one in self.members)
        suspects = [one for one in self._suspects("proof", "hint") if one.sign != "idle"]
        is_waiting = self.states["idle"] + self.states["unknown"] == len(self.members)
        has_fault = self._suspects("proof") or (
            self.states["idle"] and any(one.is_the_jobs for one in self._silent)
        )
        if is_waiting and has_fault:
            return Diagnosis(
                "hung", f"none of its {counted(len(self.members), 'device')} works", since, suspects
            )
        if self.states["unknown"] == len(self.members):
            return Diagnosis("unknown", "its devices do not say whether they work")
        return self._excused(since) or Diagnosis(
            "unknown", f"none of its {counted(len(self.members), 'device')} works", since
        )

    def while_working(self) -> Diagnosis:
        working = [one.activity for one in self.members if one.activity.state == "working"]
        if len(working) <= len(self.members) / 2 and self.states["pausing"]:
            return Diagnosis("unknown", f"{self._count('pausing')} have just paused", self._since("pausing"))
        paces = [one.pace for one in working if one.pace is not None]
        pace, starts = (
            median_low(paces) if paces else None,
            [one.slow_since for one in working if one.slow_since],
        )
        failed = [one for one in self._suspects("proof") if one.sign in ("failed", "stopped")]
        if pace is not None and pace < SLOWER:
            suspects = failed + self._suspects("brake", "clue")
            said = f"it works at {pace:.0%} of its usual pace{self._common_brake()}"
            return Diagnosis("slow", said, median_low(starts) if starts else None, suspects)
        if suspects := failed + self._suspects("brake"):
            return Diagnosis("slow", "a part of it is held back", suspects[0].since, suspects)
        if common := self._common_brake():
            return Diagnosis("slow", f"{self._count('working')} work{common}")
        usual = (
            ", and too little of its past has been seen to compare its pace"
            if pace is None
            else f", at {pace:.0%} of its usual pace"
        )
        return Diagnosis("fine", f"{self._count('working')} work{usual}")

    def unseen(self) -> str:
        silent = [one.node for one in self._silent]
        if silent:
            return f"{counted(len(silent), 'node')} did not answer, such as {silent[0]}"
        return f"{self._count('unknown')} cannot be judged" if self.states["unknown"] else ""

    def _excused(self, since: float) -> Diagnosis | None:
        if self.states["transferring"]:
            said = f"the ranks of {self._count('transferring')} move data, as for a checkpoint or a start"
            return Diagnosis("fine", said, since)
        if self.states["starting"]:
            return Diagnosis(
                "unknown", "it has not begun to work, and some of its ranks are busy on the host", since
            )
        if self.states["resting"] and not any(one.is_the_jobs for one in self._silent):
            return Diagnosis("unknown", "it has paused, as it has done before", since)
        return None

    def _count(self, state: str) -> str:
        return f"{self.states[state]:,} of its {counted(len(self.members), 'device')}"

    def _since(self, state: str) -> float:
        return median_low([one.activity.since for one in self.members if one.activity.state == state])

    def _common_brake(self) -> str:
        for name in ("hot", "port_slow", "host"):
            if (signs := self._signs[name]) and not self._singles_out(name):
                return f"; on {counted(len({one.address for one, _ in signs}), 'node')}, {_evidence(signs[0][1])}"
        return ""

    def _singles_out(self, name: str) -> bool:
        kind, having = SIGNS[name], [one for one, _ in self._signs[name]]
        if kind.needs_contrast and len(having) > len(self.members) / 2:
            return False
        is_few = len({one.address for one in having}) <= max(FEW * len(self._sizes), 1)
        return (
            kind.weight in ("proof", "hint")
            or is_few
            or (not _is_of_a_port(name) and len(having) <= FEW * len(self.members))
        )

    def _suspects(self, *weights: str) -> list[Suspect]:
        """Each place once, by its strongest sign. A node that may not be the job's comes last, and only without another."""
        names = [name for name, kind in SIGNS.items() if kind.weight in weights and self._singles_out(name)]
        found = [suspect for name in names for suspect in self._with_sign(name)]
        if "silent" in names:
            found += [_of_silence(one) for one in self._silent if one.is_the_jobs]
            found = found or list(map(_of_silence, self._silent))
        places: dict[tuple[str | None, ...], Suspect] = {}
        for one in sorted(found, key=lambda one: (_ORDER[one.sign], one.since or 0, one.node)):
            places.setdefault((one.address, one.device, one.port), one)
        return list(places.values())

    def _with_sign(self, name: str) -> Iterator[Suspect]:
        """A sign that all of a node's devices have is the node's."""
        by_node: defaultdict[str, list[tuple[Member, Sign]]] = defaultdict(list)
        for one, sign in self._signs[name]:
            by_node[one.address].append((one, sign))
        for address, pairs in by_node.items():
            is_the_nodes = not _is_of_a_port(name) and len(pairs) == self._sizes[address] > 1
            for one, sign in [min(pairs, key=lambda pair: pair[1].since)] if is_the_nodes else pairs:
                is_the_devices = not (is_the_nodes or _is_of_a_port(name))
                yield Suspect(
                    sign=name,
                    address=address,
                    node=one.node,
                    device=one.device if is_the_devices else None,
                    gpu_id=one.gpu_id if is_the_devices else None,
                    port=sign.detail if _is_of_a_port(name) else None,
                    rank=one.activity.rank if is_the_devices else None,
                    since=sign.since,
                    evidence=f"on each of its {len(pairs)} devices, {_evidence(sign)}"
                    if is_the_nodes
                    else _evidence(sign),
                    advice=_advice(sign),
                )


def _is_of_a_port(name: str) -> bool:
    return name.startswith("port_")


def _evidence(sign: Sign) -> str:
    detail = f" ({sign.detail})" if sign.detail and not _is_of_a_port(sign.name) else ""
    return sign.evidence or SIGNS[sign.name].meaning + detail


def _advice(sign: Sign) -> str:
    if sign.name == "host" and sign.detail in CAUSES:
        return CAUSES[sign.detail].advice
    return (THROTTLE_ADVICE.get(sign.detail) if sign.name in ("hot", "capped") else None) or SIGNS[
        sign.name
    ].advice


def _of_silence(node: Silent) -> Suspect:
    why, doubt = (
        f" ({node.why})" if node.why else "",
        "" if node.is_the_jobs else "; it may not be one of the job's",
    )
    kind = SIGNS["silent"]
    return Suspect(
        sign="silent",
        address=node.address,
        node=node.node,
        since=node.since,
        evidence=kind.meaning + why + doubt,
        advice=kind.advice,
    )
