"""Gymnasium's spaces, read as named sensors."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from torchwfa.checks import MAX_NAMES, MAX_SENSORS, check_count
from torchwfa.data.names import Names, sensor_name


class _Leaf(NamedTuple):
    path: tuple[Any, ...]
    """The keys and positions that lead to it through dicts and tuples."""
    start: NDArray
    size: NDArray


class Layout:
    """One sensor for each number in an observation. A reading is named by its value, and indexed from 0."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        if not isinstance(action_space, spaces.Discrete):
            wrapper = "DiscretizeAction" if isinstance(action_space, spaces.Box) else "TransformAction"
            raise ValueError(
                f"the action space is a {type(action_space).__name__}, but must be Discrete; "
                f"wrap the environment in gymnasium.wrappers.{wrapper}"
            )
        self._leaves = list(_leaves(observation_space, ()))
        check_count("the number of sensors", sum(leaf.size.size for leaf in self._leaves), most=MAX_SENSORS)
        places = [(leaf, index) for leaf in self._leaves for index in np.ndindex(leaf.size.shape)]
        plain = isinstance(observation_space, spaces.Discrete)
        self.first_action = int(action_space.start)
        self.names = Names.checked(
            _values("actions", action_space.start, action_space.n),
            [_values("observations", leaf.start[index], leaf.size[index]) for leaf, index in places],
            [] if plain else [sensor_name(leaf.path + index) for leaf, index in places],
        )

    def indices(self, observations: Sequence[Any]) -> NDArray | None:
        """[observations, sensors]; or None if any of them is outside the space."""
        columns = []
        for path, start, size in self._leaves:
            try:
                values = np.array([functools.reduce(operator.getitem, path, whole) for whole in observations])
            except (LookupError, TypeError, ValueError):
                return None
            if values.shape[1:] != size.shape or values.dtype.kind not in "biuf":
                return None
            own = values - start
            if not ((own >= 0) & (own < size) & (own == np.floor(own))).all():
                return None
            columns.append(own.reshape(len(own), -1))
        return np.hstack(columns).astype(np.int32)


def _leaves(space: spaces.Space, path: tuple[Any, ...]) -> Iterator[_Leaf]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*path, key))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        size = space.n if isinstance(space, spaces.Discrete) else space.nvec
        yield _Leaf(path, np.asarray(space.start, np.int64), np.asarray(size, np.int64))
    elif isinstance(space, spaces.MultiBinary):
        yield _Leaf(path, np.zeros(space.shape, np.int64), np.full(space.shape, 2))
    else:
        part = f"part {sensor_name(path)!r} of the observation space" if path else "the observation space"
        whole_box = isinstance(space, spaces.Box) and not path
        raise ValueError(
            f"{part} is a {type(space).__name__}, but must be Discrete, MultiDiscrete, MultiBinary, or a "
            "Tuple or Dict of those; wrap the environment in gymnasium.wrappers."
            + (
                "DiscretizeObservation(env, bins, multidiscrete=True)"
                if whole_box
                else "TransformObservation"
            )
        )


def _values(kind: str, start: Any, size: Any) -> range:
    return range(int(start), int(start) + check_count(f"the number of {kind}", int(size), most=MAX_NAMES))
