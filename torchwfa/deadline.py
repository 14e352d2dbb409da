"""A time limit for whatever runs inside it. Loops that can stop early with a sound result ask about it."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torchwfa.checks import check_weight

_DEADLINE = ContextVar("deadline", default=math.inf)
_ALARMS = ContextVar[tuple[threading.Event, ...]]("alarms", default=())


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """It cannot outlast a limit around it."""
    own = math.inf if seconds in (None, math.inf) else check_weight("seconds", seconds or 0)
    token = _DEADLINE.set(min(_DEADLINE.get(), time.monotonic() + own))
    try:
        yield
    finally:
        _DEADLINE.reset(token)


@contextmanager
def abandoned_on(alarm: threading.Event) -> Iterator[None]:
    """No time is left once another thread sets the alarm."""
    token = _ALARMS.set((*_ALARMS.get(), alarm))
    try:
        yield
    finally:
        _ALARMS.reset(token)


def seconds_left() -> float:
    """Infinite, with no limit."""
    if any(alarm.is_set() for alarm in _ALARMS.get()):
        return 0.0
    return max(0.0, _DEADLINE.get() - time.monotonic())
