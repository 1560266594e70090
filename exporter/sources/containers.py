"""The names of containers outside Kubernetes, from their engines' own files. Those are usually root's."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache

import msgspec

from exporter.linux.files import Files
from exporter.model.problems import ProblemCollector

DOCKER = "var/lib/docker/containers/{}/config.v2.json"
PODMAN = (
    "var/lib/containers/storage/overlay-containers/containers.json",
    # Containers made with --rm, and those of a transient store.
    "var/lib/containers/storage/overlay-containers/volatile-containers.json",
    "run/containers/storage/overlay-containers/volatile-containers.json",
)


class _Docker(msgspec.Struct):
    Name: str


class _Podman(msgspec.Struct):
    id: str
    names: list[str] = []


@lru_cache(maxsize=256)
def name(root: Files, container_id: str) -> str:
    """Failing that, the start of the id. It is looked up once, so that a holder's series keep their labels."""
    with ProblemCollector(), suppress(msgspec.DecodeError, UnicodeDecodeError):
        if data := root.read(DOCKER.format(container_id), long=True):
            return msgspec.json.decode(data, type=_Docker).Name.lstrip("/") or container_id[:12]
        for file in PODMAN:
            for one in msgspec.json.decode(root.read(file, long=True) or b"[]", type=list[_Podman]):
                if one.id == container_id and one.names:
                    return one.names[0]
    return container_id[:12]
