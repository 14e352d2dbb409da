"""What a process's actions, sensors and readings are called."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.checks import MAX_SENSORS, check_count, check_names
from torchwfa.data.bins import Bins, bin_of, checked_edges
from torchwfa.data.cuts import midpoints
from torchwfa.data.gauges import Range

PLAIN = "observation"
"""What stands for the sensor's name, where observations are plain."""

NOT_A_NUMBER = ("na", "n/a", "#n/a", "nan", "null", "<na>")
_DESCRIPTIVE: dict[str, Any] = {"lone_sensor": "", "gauges": (), "ranges": (), "columns": ()}


class Names(NamedTuple):
    actions: tuple[str, ...]
    readings: tuple[tuple[str, ...], ...]
    """What each sensor can show. A plain observation is that of one sensor."""
    sensors: tuple[str, ...] = ()
    """None of them, where observations are plain."""
    bins: tuple[tuple[int, tuple[float, ...]], ...] = ()
    """The index and the inner edges of each sensor whose readings are bins of a real number."""
    sees_rewards: bool = False
    """If so, the last sensor is the reward, binned. Callers give it apart from what is `shown`."""
    gaps: tuple[float, ...] = ()
    """Numbers that a binned sensor gives in place of a reading, such as -999."""
    lone_sensor: str = ""
    """What a log calls a plain observation, which stays plain in its shape."""
    gauges: tuple[int, ...] = ()
    """The sensors of numbers whose bins nobody chose. One that is not in `bins` reads whole numbers."""
    ranges: tuple[tuple[int, Range], ...] = ()
    """What each sensor of numbers read in the log."""
    columns: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Each option of `read_log` that a column played, and the column or columns."""

    @classmethod
    def checked(
        cls,
        actions: Sequence[object],
        readings: Sequence[Sequence[object]],
        sensors: Sequence[object],
        bins: Sequence[tuple[int, Sequence[float]]] = (),
        sees_rewards: bool = False,
        gaps: Sequence[float] = (),
        lone_sensor: str = "",
        gauges: Sequence[int] = (),
        ranges: Sequence[tuple[int, Sequence[float]]] = (),
        columns: Sequence[tuple[str, Sequence[str]]] = (),
    ) -> Names:
        check_count("the number of sensors", len(readings), most=MAX_SENSORS)
        if any(j not in range(len(readings)) or len(edges) + 1 != len(readings[j]) for j, edges in bins):
            raise ValueError("the bins do not fit the sensors")
        if sees_rewards and (len(readings) < 2 or len(readings) - 1 not in dict(bins)):
            raise ValueError("the reward has no bins")
        if not {*gauges, *dict(ranges)} <= set(range(len(readings))):
            raise ValueError("the gauges do not fit the sensors")
        return cls(
            check_names("actions", actions, len(actions)),
            tuple(check_names("observations", names, len(names)) for names in readings),
            check_names("sensors", sensors, len(readings)) if len(sensors) or len(readings) > 1 else (),
            tuple((j, checked_edges(edges)) for j, edges in bins),
            bool(sees_rewards),
            tuple(map(float, gaps)),
            str(lone_sensor),
            tuple(gauges),
            tuple((j, Range(*map(float, ends))) for j, ends in ranges),
            tuple((str(option), tuple(map(str, own))) for option, own in columns),
        )

    @classmethod
    def measured(
        cls, actions: Sequence[object], readings: Sequence[Sequence[object] | None], sensors: Sequence[object]
    ) -> Names:
        """Those of an environment. A sensor with None for its readings is a gauge, which has no bins yet."""
        gauges, unbinned = [j for j, own in enumerate(readings) if own is None], Bins.between(())
        named = [unbinned.names if own is None else own for own in readings]
        return cls.checked(actions, named, sensors, [(j, unbinned.edges) for j in gauges], gauges=gauges)

    def measuring(self, sensor: int, logged: Range | None, *, gauge: bool) -> Names:
        """With what is known of one more sensor of numbers."""
        ranges = dict(self.ranges) | ({} if logged is None else {sensor: logged})
        gauges = {*self.gauges, *[sensor] * gauge}
        return self._replace(gauges=tuple(sorted(gauges)), ranges=tuple(sorted(ranges.items())))

    @property
    def edges(self) -> dict[int, Sequence[float]]:
        """Those of `bins`; and for a gauge of whole numbers, the points half way between its values."""
        binned = dict[int, Sequence[float]](self.bins)
        whole = (j for j in self.gauges if j not in binned)
        return binned | {j: _between(self.readings[j]) for j in whole}

    def seeing_rewards(self, bins: Bins) -> Names:
        """With the reward as one more sensor."""
        if "reward" in self.sensors or self.sensors == (PLAIN,):
            raise ValueError(f"with sees_rewards, no sensor can be named reward, nor the only one {PLAIN}")
        readings, sensors = (*self.readings, bins.names), (*(self.sensors or [PLAIN]), "reward")
        edges = (*self.bins, (len(self.readings), bins.edges))
        return self.checked(self.actions, readings, sensors, edges, True, *self[5:])

    @property
    def shown(self) -> Names:
        """Those of the observation alone, without the reward's sensor."""
        if not self.sees_rewards:
            return self
        sensors = () if self.sensors[:-1] == (PLAIN,) else self.sensors[:-1]
        return self._replace(
            readings=self.readings[:-1], sensors=sensors, bins=self.bins[:-1], sees_rewards=False
        )

    def key_of(self, sensor: int) -> str:
        """A sensor's key in `bins` and in a log's raw readings."""
        return (self.sensors or [PLAIN])[sensor]

    def label_of(self, sensor: int) -> str:
        """What the log calls it."""
        return (self.lone_sensor if sensor == 0 else "") or self.key_of(sensor)

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(map(self.label_of, range(len(self.readings))))

    def fits(self, other: Names) -> bool:
        """Whether both number everything alike, whatever else is known of the sensors."""
        return self._replace(**_DESCRIPTIVE) == other._replace(**_DESCRIPTIVE)

    def with_reward(self, readings: NDArray, reward: NDArray | None) -> NDArray:
        """Those shown [n, sensors], and the bins of rewards [n] that are seen. None: before any action."""
        if not self.sees_rewards:
            return readings
        if reward is None:  # A constant, since a model of whole observations would drop one with a gap.
            return np.column_stack([readings, readings.max(axis=1).clip(max=0)])
        return np.column_stack([readings, bin_of(reward, self.bins[-1][1])])

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.readings))

    @property
    def observation_shape(self) -> tuple[int, ...]:
        """That of one observation."""
        return (len(self.sensors),) if self.sensors else ()

    def to_stored(self) -> dict[str, Any]:
        return {
            "actions": list(self.actions),
            "readings": [list(names) for names in self.readings],
            "sensors": list(self.sensors),
            "bins": [[j, list(edges)] for j, edges in self.bins],
            "sees_rewards": self.sees_rewards,
            "gaps": list(self.gaps),
            "lone_sensor": self.lone_sensor,
            "gauges": list(self.gauges),
            "ranges": [[j, list(ends)] for j, ends in self.ranges],
            "columns": [[option, list(own)] for option, own in self.columns],
        }

    def index_of(self, sensor: int, reading: object) -> int:
        """That of a reading's name; or for a sensor of numbers, of a number's bin. −1 if it has none."""
        edges, number = self.edges.get(sensor), as_number(reading)
        if edges is None or not math.isfinite(number):
            return position(reading, self.readings[sensor])
        return int(bin_of(np.array([reading if isinstance(reading, np.floating) else number]), edges)[0])

    def describe(self) -> str:
        sensors = self.shown.sensors
        seen = counted(len(sensors), "sensor") if sensors else counted(self.sizes[0], "observation")
        return f"{counted(len(self.actions), 'action')}, {seen}{', visible rewards' * self.sees_rewards}"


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
        return self._names.shown.readings if self._names.shown.sensors else self._names.readings[0]

    @property
    def sensors(self) -> tuple[str, ...]:
        """The name of each factor of an observation. A plain one has none, unless a log's option named it."""
        return self._names.shown.sensors or tuple(filter(None, [self._names.lone_sensor]))

    @property
    def bins(self) -> dict[str, tuple[float, ...]]:
        """Each binned sensor's inner edges: a reading r has index `bisect_right(edges, r)`.

        Where observations are plain, the key is "observation". A visible reward is binned too, as "reward".
        """
        return {self._names.key_of(j): edges for j, edges in self._names.bins}

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The least and the greatest that each sensor of numbers read in the log, with keys as in `bins`."""
        return {self._names.key_of(j): (low, high) for j, (low, high) in self._names.ranges}

    @property
    def sees_rewards(self) -> bool:
        """Whether each reward is known before the next action is chosen."""
        return self._names.sees_rewards


def position(name: object, among: Sequence[str]) -> int:
    """Where a name is, as a person might give it; −1 for nowhere."""
    if isinstance(name, list | tuple | np.ndarray) and np.ndim(name):
        name = joint_name(name)
    return next((among.index(text) for text in (str(name), as_name(name), tidy(name)) if text in among), -1)


def positions(names: Sequence[str], among: Sequence[str]) -> NDArray:
    """Where each name is; −1 for nowhere."""
    index = {name: i for i, name in enumerate(among)}
    return np.array([index.get(name, -1) for name in names])


class Renumbering:
    """From one list of names for each sensor to another. A missing or unknown reading becomes −1."""

    def __init__(self, old: Sequence[Sequence[str]], new: Names) -> None:
        self.tables = [np.append(positions(*pair), -1) for pair in zip(old, new.readings, strict=True)]
        for j in new.edges:
            self.tables[j][:-1] = [new.index_of(j, name) for name in old[j]]

    def __call__(self, readings: NDArray) -> NDArray:
        """readings: [n], or [n, sensors]."""
        columns = zip(self.tables, readings.reshape(len(readings), -1).T, strict=True)
        return np.column_stack([table[column] for table, column in columns]).reshape(readings.shape)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def sensor_name(path: Iterable[object]) -> str:
    """That of one number in a nested observation, from the keys and positions that lead to it."""
    return ".".join(map(str, path))


def joint_name(parts: Iterable[object]) -> str:
    """That of an action in several parts."""
    return ",".join(map(as_name, parts))


def as_name(value: Any) -> str:
    """As text, with True, 1.0 and 1 all named as the index that they are."""
    whole = isinstance(value, bool | np.bool_ | float | np.floating) and float(value).is_integer()
    return str(int(value) if whole else value)


def as_number(value: Any) -> float:
    """NaN for anything else."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def is_missing(value: object) -> bool:
    """Whether it is "", or one of the ways in which Python, numpy and pandas say that there is no value."""
    return not value.strip() if isinstance(value, str) else str(value) in ("None", "nan", "<NA>", "NaT")


def tidy(name: object) -> str:
    """A name without the differences that cannot be seen: outer spaces, and how accents are encoded."""
    return unicodedata.normalize("NFC", str(name).strip())


def sorted_names(names: Iterable[str]) -> list[str]:
    """Whole numbers by value, so that "2" comes before "10", then the rest alphabetically."""
    return sorted(names, key=lambda name: (0, int(name), name) if is_whole(name) else (1, 0, name))


@lru_cache(MAX_SENSORS)
def _between(values: tuple[str, ...]) -> tuple[float, ...]:
    return tuple(midpoints(np.array(values, float)).tolist())


def is_whole(name: str) -> bool:
    return len(name) < 100 and name.removeprefix("-").isdecimal()
