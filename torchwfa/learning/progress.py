"""The finished stages of a run, kept so that it can go on after being killed."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchwfa import storage
from torchwfa.ranks import ALONE, Ranks

log = logging.getLogger(__name__)

SUBFOLDER = "progress"

Stored = dict[str, Any]
"""Tensors, numbers, text, and lists and dicts of those."""


class Progress:
    """The first rank reads and writes for all. With no folder, nothing is kept.

    Attributes:
        seconds: what each stage took, in whichever attempt finished it.
    """

    def __init__(self, folder: Path | None = None, ranks: Ranks = ALONE) -> None:
        self.folder, self.ranks = folder, ranks
        self.seconds: dict[str, float] = {}

    def stage(self, name: str, make: Callable[[], Stored]) -> Stored:
        """What `make` gave before, or gives now. Every rank calls it, and gets the first rank's result."""
        if (stored := self.load(name)) is None:
            began, result = time.perf_counter(), make()
            own: Stored = {"result": result, "seconds": time.perf_counter() - began}
            self.save(name, own)
            stored = self.ranks.led(lambda: own)
        else:
            log.info("Resuming after the stage %s", name)
        self.seconds[name] = stored["seconds"]
        return stored["result"]

    def check_same(self, name: str, digest: str) -> None:
        """That the stages were made from this input."""
        if (stored := self.load(name)) is None:
            self.save(name, {"digest": digest})
        elif stored["digest"] != digest:
            raise ValueError(
                f"the {name} has changed since the run in {self.folder} began. Put it back to resume, or "
                f"delete the folder {SUBFOLDER} there to start again"
            )

    def load(self, name: str) -> Stored | None:
        def stored() -> Stored | None:
            path = self._path(name)
            try:
                return storage.load(path, "stage") if path and path.exists() else None
            except ValueError as error:
                raise ValueError(f"{error}. Or delete it, and that stage will be run again") from error

        return self.ranks.led(stored)

    def save(self, name: str, content: Stored) -> None:
        if path := self._path(name):
            storage.save(path, "stage", content)

    def _path(self, name: str) -> Path | None:
        return self.folder / SUBFOLDER / f"{name}.pt" if self.folder and self.ranks.leads else None
