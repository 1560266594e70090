"""`capture`: the driver files that a poll reads, packed for a bug report or a regression test."""

from __future__ import annotations

import argparse
import io
import posixpath
import re
import tarfile
from contextlib import closing

from msgspec.structs import replace

from exporter import atomic
from exporter.backends import host
from exporter.cli.setup import machine
from exporter.config.schema import Settings, Workloads
from exporter.engine import Engine
from exporter.linux import ids, pci
from exporter.linux.files import Files, Node
from exporter.model.snapshot import Snapshot
from exporter.outputs import reports
from exporter.outputs.exposition import render
from exporter.outputs.prometheus import Exposition
from exporter.text import printable

IDENTIFYING_FILES = ("device_uuid", "device_sn", "unique_id", "serial_number", "tt_serial", "tt_asic_id")
IDENTIFYING_LINES = re.compile(rb"(?m)(?:(?<=^unique_id )|(?<=^hive_id ))[1-9]\d*")


class Recording:
    """What was seen, by path below the root. Links on the way to a file are not kept, only where they led."""

    def __init__(self, real: Files) -> None:
        self.files: dict[str, bytes] = {}
        self.links: dict[str, str] = {}
        self.folders: set[str] = set()
        recording = self

        def key(folder: Files, name: str) -> str:
            return posixpath.normpath((folder.path + name).removeprefix(real.path))

        class Recorded(Files):
            def read(self, name: str, *, long: bool = False) -> bytes | None:
                data = super().read(name, long=long)
                if data is not None:
                    recording.files[key(self, name)] = data
                return data

            def names(self, folder: str = "") -> list[str]:
                names = super().names(folder)
                recording.folders.update(key(self, posixpath.join(folder, name)) for name in names)
                return names

            def link(self, name: str) -> str | None:
                target = super().link(name)
                if target is not None:
                    recording.links[key(self, name)] = posixpath.basename(target)
                return target

            def open_node(self, name: str) -> Node:
                recording.files[key(self, name)] = b""
                return real.open_node(name)

        self.root: Files = Recorded(real.path)


def run(arguments: argparse.Namespace) -> int:
    with machine(arguments) as node:
        recording = Recording(node.root)
        # Who uses the devices is nobody else's business, and neither are an operator's labels.
        given = node.config.settings
        settings = Settings(
            given.poll, devices=given.devices, workloads=Workloads(kubelet=False, processes=False)
        )
        config = replace(node.config, settings=settings, profile=None)
        with closing(Engine(config, recording.root, simulated=node.simulated)) as engine:
            snapshot = _without_identifiers(engine.once())
        for name in host.FILES:
            recording.root.read(name, long=True)
        files = _masked(recording.files.copy()) | _model_names(node.root, snapshot)
    files["metrics.txt"] = render(Exposition(settings).encode(snapshot), openmetrics=False)
    files["doctor.txt"] = f"{reports.diagnosis(snapshot)}\n".encode()
    atomic.write(arguments.output, _pack(files, recording.links.copy(), recording.folders.copy()))
    print(f"Wrote {printable(arguments.output)}: {len(snapshot.devices)} devices, identifiers masked.")
    return 0


def _masked(files: dict[str, bytes]) -> dict[str, bytes]:
    """Each identifier becomes a number of the same shape, so that devices stay distinct."""
    numbers: dict[bytes, int] = {}

    def number(identifier: bytes) -> bytes:
        return b"%d" % numbers.setdefault(identifier, len(numbers) + 1)

    def mask(name: str, data: bytes) -> bytes:
        if name.endswith("/properties"):
            return IDENTIFYING_LINES.sub(lambda match: number(match[0]), data)
        if posixpath.basename(name) not in IDENTIFYING_FILES or not data.strip():
            return data
        digits = number(data)
        return re.sub(rb"[^-]", b"0", data.strip())[: -len(digits)] + digits + b"\n"

    return {name: mask(name, files[name]) for name in sorted(files)}


def _without_identifiers(snapshot: Snapshot) -> Snapshot:
    views = (
        replace(
            view, device=replace(d := view.device, uuid=d.uuid and "masked", serial=d.serial and "masked")
        )
        for view in snapshot.devices
    )
    return replace(snapshot, devices=tuple(views))


def _model_names(root: Files, snapshot: Snapshot) -> dict[str, bytes]:
    models = {}
    for view in snapshot.devices:
        folder = root / f"{pci.DEVICES}/{view.device.id}"
        vendor, device, revision = (folder.integer(name, 16) for name in ("vendor", "device", "revision"))
        if vendor and device:
            models[vendor, device, revision] = ids.model(root.path, vendor, device, revision)
    return ids.excerpt(models)


def _pack(files: dict[str, bytes], links: dict[str, str], folders: set[str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name in sorted({*files, *links, *folders}):
            entry = tarfile.TarInfo(name)
            if name in files:
                entry.size = len(files[name])
            elif name in links:
                entry.type, entry.linkname = tarfile.SYMTYPE, links[name]
            else:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(entry, io.BytesIO(files.get(name, b"")))
    return buffer.getvalue()
