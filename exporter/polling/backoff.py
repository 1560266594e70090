"""When to try again."""

import time

FIRST_SECONDS = 0.5
LONGEST_SECONDS = 120


class Backoff:
    """Doubles the wait at each failure, and forgets failures after a long quiet spell."""

    def __init__(self) -> None:
        self._delay = 0.0
        self._retry_at = 0.0

    def failed(self) -> None:
        now = time.monotonic()
        if now > self._retry_at + LONGEST_SECONDS:
            self._delay = 0
        self._delay = min(max(2 * self._delay, FIRST_SECONDS), LONGEST_SECONDS)
        self._retry_at = now + self._delay

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._retry_at
