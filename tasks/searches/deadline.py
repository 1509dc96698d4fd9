"""The time that a search has."""

import time


class OutOfTime(Exception):
    """Raised in place of a trial that would start too late."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end, self.was_missed = time.monotonic() + seconds, False

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    @property
    def has_time(self) -> bool:
        return self.seconds_left > 0

    def require_time(self) -> None:
        if not self.has_time:
            self.was_missed = True
            raise OutOfTime
