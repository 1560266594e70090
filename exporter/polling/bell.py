"""A timed wait that a step of the wall clock cannot lengthen.

In Python 3.10, and in later builds such as conda's, `threading` times its waits by the wall clock. A clock
that is set back by an hour would stop the polls for that hour.
"""

import os
import select
import weakref


class Bell:
    """For one waiting thread. A ring is kept until it is heard."""

    def __init__(self) -> None:
        self._fd = os.eventfd(0)
        self._poll = select.poll()
        self._poll.register(self._fd, select.POLLIN)
        weakref.finalize(self, os.close, self._fd).atexit = False

    def ring(self) -> None:
        os.eventfd_write(self._fd, 1)

    def wait(self, seconds: float) -> bool:
        """Whether it rang."""
        return bool(self._poll.poll(1000 * max(seconds, 0)) and os.eventfd_read(self._fd))
