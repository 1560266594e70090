"""Which container the kubelet gave which devices."""

from __future__ import annotations

from typing import TYPE_CHECKING

from exporter.config.schema import Settings
from exporter.linux.files import Files
from exporter.model.snapshot import Snapshot
from exporter.sources.protocol import Result

if TYPE_CHECKING:
    from exporter.util.rpc import Method

# The request gives up before the source is called hung, so that the problem keeps one name.
REQUEST_SHARE = 0.8


class KubeletSource:
    name = "kubelet"
    least_timeout = 0.0

    def __init__(self, root: Files) -> None:
        self._root = root
        self._method: Method | None = None

    def read(self, snapshot: Snapshot, settings: Settings) -> Result | None:
        socket = settings.workloads.kubelet_socket.lstrip("/")
        if not (snapshot.devices and self._root.inode(socket.rpartition("/")[0])):
            return None
        # gRPC and protobuf cost several MiB, which a machine without a kubelet is spared.
        from exporter.sources.podresources import MESSAGES, METHOD, list_claims
        from exporter.util.rpc import Method

        self._method = self._method or Method(METHOD, MESSAGES)
        timeout = REQUEST_SHARE * settings.poll.timeout
        return Result(claims=list_claims(self._method, self._root.path + socket, timeout))
