"""A progress bar for the outermost long stage, on a terminal alone. TQDM_DISABLE=1 hides it there too."""

import logging
import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_DELAY = 1.0  # seconds; a quicker stage shows nothing


class _Bar(logging.Handler):
    """As a handler of the package's log, it steps aside for each message."""

    def __init__(self, shown: Any, unit: str) -> None:
        super().__init__()
        self.shown, self.unit = shown, unit

    def emit(self, record: logging.LogRecord) -> None:
        self.shown.clear()


_OPEN = ContextVar[_Bar | None]("bar", default=None)
_HIDDEN = ContextVar("hidden", default=False)


@contextmanager
def bar(title: str, total: float, unit: str, *, at_most: bool = False) -> Iterator[None]:
    """It counts what `advance` is given in this unit. at_most: whether the stage may end before its total."""
    watched = (
        getattr(sys.stderr, "isatty", bool)() and multiprocessing.current_process().name == "MainProcess"
    )
    if _OPEN.get() is not None or _HIDDEN.get() or not watched or not 0 < total < float("inf"):
        yield
        return
    from tqdm import tqdm

    form = "{desc} {percentage:3.0f}% |{bar}| " + "at most " * at_most + "{remaining} left"
    options = {"leave": False, "delay": _DELAY, "miniters": 0, "smoothing": 0, "dynamic_ncols": True}
    with tqdm(desc=title, total=total, bar_format=form, **options) as shown:
        token = _OPEN.set(own := _Bar(shown, unit))
        logging.getLogger(__package__).addHandler(own)
        try:
            yield
        finally:
            logging.getLogger(__package__).removeHandler(own)
            _OPEN.reset(token)


def hide() -> None:
    """For a process that shares its terminal with one that leads."""
    _HIDDEN.set(True)


def advance(amount: float, unit: str) -> None:
    """Work in another unit only redraws the bar."""
    if (own := _OPEN.get()) is not None and not own.shown.disable:
        own.shown.update(min(amount, 0.99 * own.shown.total - own.shown.n) if unit == own.unit else 0)
