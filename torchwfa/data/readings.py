"""From observations as users hold them, by name or as raw numbers, to indices."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.bins import bin_of
from torchwfa.data.names import PLAIN, Names, as_number, is_missing, sensor_name

Reading = str | float | None
Observation = Reading | Sequence[Reading] | Mapping[str, Reading]


def indices_by_name(names: Names, observation: Observation) -> list[int]:
    """One for each sensor; −1 for a reading that is missing or unknown."""
    if isinstance(observation, Mapping) and observation.keys() == {names.lone_sensor}:
        observation = observation[names.lone_sensor]
    indices = []
    for j, reading in enumerate(_by_sensor(names.sensors, observation)):
        gap = is_missing(reading) or as_number(reading) in names.gaps
        indices.append(-1 if gap else names.index_of(j, reading))
        if indices[-1] < 0 and not gap:
            if j in dict(names.bins):
                sensor = (names.sensors or [PLAIN])[j]
                raise ValueError(f"{sensor} takes a finite number, or None if it is missing; got {reading!r}")
            _warn_of_unknown(reading, names.readings[j])
    return indices


def indices_of_raw(names: Names, raw: NDArray) -> NDArray:
    """Floats [batch, sensors] → indices. A sensor of words has no raw number, so it takes their index."""
    indices, edges = np.empty(raw.shape, dtype=np.int64), dict(names.bins)
    for j, (column, known) in enumerate(zip(raw.T, names.readings, strict=True)):
        if j in edges:
            gaps = names.gaps if j < len(names.shown.readings) else ()
            indices[:, j] = np.where(np.isin(column, np.array(gaps, raw.dtype)), -1, bin_of(column, edges[j]))
            continue
        numbers = np.array([as_number(name) for name in known], dtype=raw.dtype)
        numbers = np.arange(len(known)) if np.isnan(numbers).any() else numbers
        order = numbers.argsort()
        found = order[np.searchsorted(numbers[order], column).clip(max=len(known) - 1)]
        indices[:, j] = np.where(numbers[found] == column, found, -1)
        if (unknown := (indices[:, j] < 0) & ~np.isnan(column) & (column != -1)).any():
            _warn_of_unknown(float(column[unknown][0]), known)
    return indices


def _warn_of_unknown(reading: object, known: Sequence[str]) -> None:
    warnings.warn(
        f"unknown observation {reading!r}, taken as missing (known: {', '.join(known[:8])})", stacklevel=5
    )


def _by_sensor(sensors: Sequence[str], observation: Observation) -> Sequence[object]:
    if observation is None or not sensors:
        return [observation] * max(1, len(sensors))
    readings = dict(_flattened(observation, ()))
    if isinstance(observation, Mapping):
        if readings.keys() <= set(sensors):
            return [readings.get(sensor) for sensor in sensors]
    elif readings.keys() == set(sensors) and any("." in sensor for sensor in sensors):
        return [readings[sensor] for sensor in sensors]
    elif np.asarray(observation, dtype=object).shape == (len(sensors),) == (len(readings),):
        return list(observation)  # type: ignore[arg-type]
    raise ValueError(f"give a list or a dict of the readings of {', '.join(sensors)}; got {observation!r}")


def _flattened(observation: object, path: tuple[object, ...]) -> Iterator[tuple[str, object]]:
    """Each reading of a nested observation, such as Gymnasium gives, under its sensor's name."""
    if isinstance(observation, Mapping | list | tuple) or np.ndim(observation):  # type: ignore[arg-type]
        parts: Any = observation
        for key, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
            yield from _flattened(part, (*path, key))
    else:
        yield sensor_name(path), observation
