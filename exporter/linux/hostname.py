"""The name of the machine, which inside a pod is not the hostname."""

import os
import socket


def node_name() -> str:
    # Our chart and the vendors' charts pass it in this variable.
    return os.environ.get("NODE_NAME") or socket.gethostname()
