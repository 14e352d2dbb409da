"""What a process's actions, sensors and readings are called."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.checks import MAX_SENSORS, check_count, check_names


class Names(NamedTuple):
    actions: tuple[str, ...]
    readings: tuple[tuple[str, ...], ...]
    """What each sensor can show. A plain observation is that of one sensor."""
    sensors: tuple[str, ...] = ()
    """None of them, where observations are plain."""

    @classmethod
    def checked(
        cls, actions: Sequence[object], readings: Sequence[Sequence[object]], sensors: Sequence[object]
    ) -> Names:
        check_count("the number of sensors", len(readings), most=MAX_SENSORS)
        return cls(
            check_names("actions", actions, len(actions)),
            tuple(check_names("observations", names, len(names)) for names in readings),
            check_names("sensors", sensors, len(readings)) if len(sensors) or len(readings) > 1 else (),
        )

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.readings))

    @property
    def observation_shape(self) -> tuple[int, ...]:
        """That of one observation, as callers give it."""
        return (len(self.sensors),) if self.sensors else ()

    def to_stored(self) -> dict[str, Any]:
        readings = [list(names) for names in self.readings]
        return {"actions": list(self.actions), "readings": readings, "sensors": list(self.sensors)}

    def describe(self) -> str:
        seen = f"{len(self.sensors)} sensors" if self.sensors else f"{self.sizes[0]} observations"
        return f"{len(self.actions)} actions, {seen}"


class Named:
    """Anything that has these names."""

    _names: Names

    @property
    def actions(self) -> tuple[str, ...]:
        """The name of each action, by index."""
        return self._names.actions

    @property
    def observations(self) -> tuple[Any, ...]:
        """The name of each observation, by index. With several sensors, a tuple of names for each."""
        return self._names.readings if self._names.sensors else self._names.readings[0]

    @property
    def sensors(self) -> tuple[str, ...]:
        """The name of each factor of an observation; none, where observations are plain."""
        return self._names.sensors


def positions(names: Sequence[str], among: Sequence[str]) -> NDArray:
    """Where each name is; −1 for nowhere."""
    index = {name: i for i, name in enumerate(among)}
    return np.array([index.get(name, -1) for name in names])


class Renumbering:
    """From one list of names for each sensor to another. A missing or unknown reading becomes −1."""

    def __init__(self, old: Sequence[Sequence[str]], new: Sequence[Sequence[str]]) -> None:
        self.tables = [np.append(positions(own, other), -1) for own, other in zip(old, new, strict=True)]

    def __call__(self, readings: NDArray) -> NDArray:
        """readings: [n], or [n, sensors]."""
        columns = zip(self.tables, readings.reshape(len(readings), -1).T, strict=True)
        return np.column_stack([table[column] for table, column in columns]).reshape(readings.shape)


def sensor_name(path: Iterable[object]) -> str:
    """That of one number in a nested observation, from the keys and positions that lead to it."""
    return ".".join(map(str, path))


def as_name(value: Any) -> str:
    """As text, with True, 1.0 and 1 all named as the index that they are."""
    whole = isinstance(value, bool | np.bool_ | float | np.floating) and float(value).is_integer()
    return str(int(value) if whole else value)


def tidy(name: object) -> str:
    """A name without the differences that cannot be seen: outer spaces, and how accents are encoded."""
    return unicodedata.normalize("NFC", str(name).strip())


def sorted_names(names: Iterable[str]) -> list[str]:
    """Whole numbers by value, so that "2" comes before "10", then the rest alphabetically."""
    return sorted(names, key=lambda name: (0, int(name), name) if _is_whole(name) else (1, 0, name))


def _is_whole(name: str) -> bool:
    return len(name) < 100 and name.removeprefix("-").isdecimal()
