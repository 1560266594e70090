"""Tells systemd that the daemon is ready, as sd_notify(3) describes."""

from __future__ import annotations

import os
import socket


def notify_ready() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            abstract = address.startswith("@")
            manager.sendto(b"READY=1", socket.MSG_DONTWAIT, "\0" + address[1:] if abstract else address)
