"""From observations as users hold them, by name or as raw numbers, to indices."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.bins import bin_of
from torchwfa.data.cuts import midpoints
from torchwfa.data.names import NOT_A_NUMBER, Names, as_number, is_missing, position, sensor_name

Reading = str | float | None
Observation = Reading | Sequence[Reading] | Mapping[str, Reading]


def by_name(names: Names, observation: Observation) -> tuple[NDArray, NDArray]:
    """Each sensor's index, −1 if it is missing or unknown; and its number, if it was given one: [sensors]."""
    if isinstance(observation, Mapping) and observation.keys() == {names.lone_sensor}:
        observation = observation[names.lone_sensor]
    indices, numbers, edges = np.full(len(names.sizes), -1), np.full(len(names.sizes), np.nan), names.edges
    for j, reading in enumerate(_by_sensor(names.sensors, observation)):
        if is_missing(reading) or (number := as_number(reading)) in names.gaps:
            continue
        if j in edges and math.isfinite(number):
            given = np.array([reading if isinstance(reading, np.floating) else number])
            (indices[j],), (numbers[j],) = bin_of(given := in_range(names, j, given), edges[j]), given
        elif (index := position(reading, names.readings[j])) >= 0:
            indices[j] = index
        elif j in dict(names.bins):
            if str(reading).strip().lower() not in (*NOT_A_NUMBER, "none"):
                raise ValueError(
                    f"{names.key_of(j)} takes a finite number, or None if it is missing; got {reading!r}"
                )
        else:
            _warn_of_unknown(reading, names.readings[j])
    return indices, numbers


def by_number(names: Names, raw: NDArray) -> tuple[NDArray, NDArray]:
    """The same for floats [batch, sensors]. A sensor of words has no raw number, so it takes their index."""
    indices, numbers, edges = np.empty(raw.shape, dtype=np.int64), np.full(raw.shape, np.nan), names.edges
    for j, (column, known) in enumerate(zip(raw.T, names.readings, strict=True)):
        if j in edges:
            gaps = names.gaps if j < len(names.shown.readings) else ()
            if j not in dict(names.bins) and as_number(known[0]) > -1:  # as for any other whole numbers
                gaps = (*gaps, -1)
            column = in_range(names, j, np.where(np.isin(column, np.array(gaps, raw.dtype)), np.nan, column))
            indices[:, j], numbers[:, j] = bin_of(column, edges[j]), column
            continue
        values = raw_values(known).astype(raw.dtype)
        order = values.argsort()
        found = order[np.searchsorted(values[order], column).clip(max=len(known) - 1)]
        indices[:, j] = np.where(values[found] == column, found, -1)
        if (unknown := (indices[:, j] < 0) & ~np.isnan(column) & (column != -1)).any():
            _warn_of_unknown(float(column[unknown][0]), known)
    return indices, numbers


def as_floats(names: Names, indices: NDArray, numbers: NDArray) -> NDArray:
    """The inverse of `by_number`."""
    floats, edges = numbers.copy(), names.edges
    for j, known in enumerate(names.readings):
        if j not in edges:
            floats[:, j] = np.append(raw_values(known), np.nan)[indices[:, j]]
    return floats


def finest(names: Names, indices: NDArray, numbers: NDArray) -> NDArray:
    """[sensors], from what `by_name` gives: floats, unless no sensor reads a number or a bin was named."""
    by_bin = not names.edges or any(indices[j] >= 0 and np.isnan(numbers[j]) for j in names.edges)
    return indices if by_bin else as_floats(names, indices[None], numbers[None])[0]


def raw_values(readings: Sequence[str]) -> NDArray:
    """What stands for each of a sensor's categories among floats."""
    numbers = np.array([as_number(name) for name in readings])
    return np.arange(len(readings), dtype=float) if np.isnan(numbers).any() else numbers


def in_range(names: Names, sensor: int, numbers: NDArray) -> NDArray:
    if (logged := dict(names.ranges).get(sensor)) is None:
        return numbers
    return logged.checked(names.label_of(sensor), numbers, gauge=sensor in names.gauges)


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


def middles_of(names: Names, sensor: int) -> NDArray:
    """[readings]: a number for each of a sensor of numbers."""
    if np.isfinite(named := np.array(list(map(as_number, names.readings[sensor])))).all():
        return named
    edges = names.edges[sensor]
    low, high = dict(names.ranges).get(sensor, (edges[0], edges[-1]) if edges else (0, 0))
    return midpoints(np.array([low, *edges, high]).clip(low, high))
