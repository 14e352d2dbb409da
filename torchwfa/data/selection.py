"""Trajectories made from other trajectories."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.bins import Bins, bin_of
from torchwfa.data.trajectories import Trajectories

_BY_STEP = ("action", "observation", "reward", "probability")
_BY_EPISODE = ("lengths", "first_observation", "terminated", "_midway")


def selected(data: Trajectories, kept: NDArray) -> Trajectories:
    """The steps [steps] that are kept. What is left of an episode after a gap begins midway."""
    episode, ends = np.repeat(np.arange(data.num_episodes), data.lengths), data.lengths.cumsum()
    linked = kept[:-1] & kept[1:] & (episode[:-1] == episode[1:])
    firsts, lasts = (np.flatnonzero(kept & ~np.insert(linked, at, False)) for at in (0, len(linked)))
    part, own = copy.copy(data), episode[firsts]
    for name in _BY_STEP:
        if (values := getattr(data, name)) is not None:
            setattr(part, name, values[kept])
    part.lengths, part.first_observation = lasts - firsts + 1, data.first_observation[own]
    part.raw = {sensor: numbers[kept] for sensor, numbers in data.raw.items()}
    part.first_raw = {sensor: numbers[own] for sensor, numbers in data.first_raw.items()}
    part.terminated = data.terminated[own] & (lasts == ends[own] - 1)
    part._midway = data._midway[own] | (firsts > (ends - data.lengths)[own])
    return part


def concatenated(parts: Sequence[Trajectories]) -> Trajectories:
    """They have the same names."""
    whole = copy.copy(parts[0])
    for name in _BY_STEP + _BY_EPISODE:
        if getattr(whole, name) is not None:
            setattr(whole, name, np.concatenate([getattr(part, name) for part in parts]))
    whole.raw = {sensor: np.concatenate([part.raw[sensor] for part in parts]) for sensor in whole.raw}
    whole.first_raw = {
        sensor: np.concatenate([part.first_raw[sensor] for part in parts]) for sensor in whole.raw
    }
    return whole


def rebinned(data: Trajectories, more: Mapping[int, NDArray]) -> Trajectories:
    """With more inner edges for some of the sensors that have raw readings."""
    finer, names = copy.copy(data), data._names
    readings, edges = list(names.readings), dict(names.bins)
    finer.observation, finer.first_observation = data.observation.copy(), data.first_observation.copy()
    for sensor, extra in more.items():
        edges[sensor], readings[sensor] = Bins.between(np.union1d(edges[sensor], extra).tolist())
        for indices, raw in ((finer.observation, data.raw), (finer.first_observation, data.first_raw)):
            indices.reshape(len(indices), -1)[:, sensor] = bin_of(raw[names.key_of(sensor)], edges[sensor])
    finer._names = names._replace(readings=tuple(readings), bins=tuple(edges.items()))
    return finer
