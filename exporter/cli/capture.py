"""`capture`: the driver files that a poll reads, packed for a bug report or a regression test."""

from __future__ import annotations

import argparse
import io
import posixpath
import tarfile
from contextlib import closing

from msgspec.structs import replace

from exporter.backends import registry
from exporter.cli import output
from exporter.cli.masking import Masker
from exporter.cli.setup import machine
from exporter.config.schema import Settings, Workloads
from exporter.engine import Engine
from exporter.linux import ids
from exporter.linux.files import Files, Node
from exporter.outputs import reports
from exporter.outputs.exposition import render
from exporter.outputs.prometheus import Exposition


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
    node = machine(arguments)
    recording = Recording(node.root)
    # Who uses the devices is nobody else's business, and neither are an operator's labels.
    given = node.config.settings
    settings = Settings(
        given.poll, devices=given.devices, workloads=Workloads(kubelet=False, processes=False)
    )
    config = replace(node.config, settings=settings, profile=None)
    with closing(Engine(config, recording.root, simulated=node.simulated)) as engine:
        snapshot = engine.once()
    # A device that is filtered out has had its files read too, so every vendor's rules apply.
    masker = Masker(
        [*registry.installed_facts(), *snapshot.vendors.values()], snapshot, recording.files.copy()
    )
    snapshot = masker.snapshot(snapshot)
    files = {
        masker.path(path): masker.file(path, data) for path, data in sorted(recording.files.copy().items())
    }
    files |= ids.excerpt(node.root)
    files["metrics.txt"] = masker.text(render(Exposition(settings).encode(snapshot), openmetrics=False))
    files["doctor.txt"] = masker.text(f"{reports.diagnosis(snapshot)}\n".encode())
    links = {masker.path(path): masker.path(target) for path, target in recording.links.copy().items()}
    output.write(arguments.output, _pack(files, links, set(map(masker.path, recording.folders.copy()))))
    output.confirm(arguments.output, f": {len(snapshot.devices)} devices, identifiers masked")
    return 0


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
