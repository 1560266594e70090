"""The shape of `/api/v1/snapshot`. Within version 1, fields are only added; docs/reference/api.md describes each."""

from __future__ import annotations

from datetime import datetime

from msgspec import Struct

from exporter.model import maintenance
from exporter.model.activity import Activity
from exporter.model.health import Health, moment

VERSION = 1
PATH = "/api/v1/snapshot"
# What needs attention, the most urgent first. A `notice` costs some readings and no device.
URGENCY = ("failed", "degraded", "unknown", "slow", "notice")


class Problem(Struct):
    place: str
    message: str
    fix: str


class Verdict(Struct):
    kind: str
    title: str
    meaning: str
    evidence: str
    advice: str
    is_waste: bool
    cause: str = ""


class Roofline(Struct):
    peak_flops: float | None
    precision: str
    precision_note: str
    peak_bytes_per_second: float | None
    compute_ratio: float | None
    memory_ratio: float | None
    ceilings_used: dict[str, float]


class Holder(Struct):
    name: str
    labels: dict[str, str]
    partition: str
    holds: str
    memory_used_bytes: float | None


class Job(Struct):
    """`labels` are those that tell the job or pod from others."""

    labels: dict[str, str]
    partition: str
    activity: Activity


class Pe(Struct):
    id: str
    occupied: bool
    utilization_ratio: float | None


class Block(Struct):
    id: str
    title: str
    purpose: str
    busy_ratio: float


class Partition(Struct):
    id: str
    title: str
    profile: str
    utilization_ratio: float | None
    memory_used_bytes: float | None
    memory_total_bytes: float | None
    verdict: Verdict | None
    roofline: Roofline


class Reading(Struct):
    name: str
    labels: dict[str, str]
    value: int | float


class History(Struct):
    age_seconds: list[float]
    utilization_ratio: list[float | None]
    memory_used_bytes: list[float | None]
    chip_celsius: list[float | None]
    power_watts: list[float | None]


class Device(Struct, kw_only=True):
    gpu_id: int
    id: str
    vendor: str
    vendor_name: str
    name: str
    model: str
    uuid: str
    driver_version: str
    state: str
    up: bool
    status: str
    attention: str
    age_seconds: float | None
    health: Health
    problems: list[Problem]
    utilization_ratio: float | None
    utilization_is_upper_bound: bool
    memory_used_bytes: float | None
    memory_total_bytes: float | None
    temperature_celsius: float | None
    temperature_limit_celsius: float | None
    temperature_sensor: str
    power_watts: float | None
    power_limit_watts: float | None
    verdict: Verdict | None
    roofline: Roofline
    holders: list[Holder]
    pes: list[Pe]
    blocks: list[Block]
    partitions: list[Partition]
    history: History
    readings: list[Reading] | None
    jobs: list[Job] = []


class Backend(Struct):
    name: str
    up: bool
    starting: bool
    devices: int
    devices_down: int
    devices_awaited: int
    problems: list[Problem]


class Port(Struct):
    name: str
    pci_address: str
    link_layer: str
    state: str
    level: str
    bits_per_second: float | None
    nearest_devices: list[str]
    health: Health = Health()


class Maintenance(Struct):
    since: datetime
    until: datetime
    reason: str


class Note(Struct):
    level: str
    gpu_ids: list[int]
    subject: str
    text: str
    advice: str


class Totals(Struct):
    utilization_ratio: float | None
    utilization_is_upper_bound: bool
    utilization_devices: int
    power_watts: float | None
    power_devices: int


class Node(Struct, kw_only=True):
    api_version: int
    version: str
    host: str
    simulated: bool
    interval_seconds: float
    age_seconds: float | None
    starting: bool
    stalled: bool
    summary: str
    health: Health
    attention: list[Note]
    totals: Totals
    devices: list[Device]
    backends: list[Backend]
    ports: list[Port] = []
    maintenance: Maintenance | None = None


def maintenance_of(work: maintenance.Maintenance | None) -> Maintenance | None:
    return Maintenance(moment(work.since), moment(work.until), work.reason) if work else None


def urgency(level: str) -> int:
    """For sorting. What needs no attention comes last."""
    return URGENCY.index(level) if level in URGENCY else len(URGENCY)
