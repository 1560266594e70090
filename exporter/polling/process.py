"""The parent's handle on one child process."""

from __future__ import annotations

import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from exporter.polling import wire


class Child:
    def __init__(self) -> None:
        self.control, theirs = wire.pair()
        self.killed = False
        started: queue.SimpleQueue[subprocess.Popen[bytes] | OSError] = queue.SimpleQueue()
        with theirs:
            threading.Thread(target=self._keep, args=(theirs, started), name="child", daemon=True).start()
            process = started.get()
        if isinstance(process, OSError):
            self.control.close()
            raise process
        self._process = process

    def _keep(
        self, theirs: socket.socket, started: queue.SimpleQueue[subprocess.Popen[bytes] | OSError]
    ) -> None:
        # The kernel kills the child when the thread that started it ends, so this one waits for it.
        try:
            process = subprocess.Popen(
                # -c, with the parent's own search path, so that nothing is imported from the current folder.
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *map(os.path.abspath, sys.path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            started.put(error)
            return
        started.put(process)
        process.wait()

    def channel(self) -> socket.socket:
        """A new socket, served by a thread of its own in the child."""
        ours, theirs = wire.pair()
        with theirs:
            socket.send_fds(self.control, [b"+"], [theirs.fileno()], socket.MSG_NOSIGNAL)
        return ours

    def gone(self) -> bool:
        """A killed child stays for as long as one of its threads is stuck in the kernel."""
        return self._process.returncode is not None

    def kill(self) -> None:
        self.killed = True
        if not self.gone():
            self._process.kill()
        self.control.close()

    def ending(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            if (code := self._process.wait(0.5)) < 0:
                return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return "ended unexpectedly"


_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from exporter.polling.child import main; main()"
