"""A Minari dataset as one row for each step."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces
from numpy.typing import NDArray

from torchwfa.checks import MAX_SENSORS, MAX_STEPS, check_cells, check_count
from torchwfa.data.names import sensor_name


def minari_data(folder: Path) -> Path | None:
    """A dataset's `data` folder, given that or the one above it."""
    return next((own for own in (folder / "data", folder) if (own / "metadata.json").is_file()), None)


def open_minari(folder: Path) -> Any:
    data = minari_data(folder) or folder
    try:
        # Minari would otherwise build the environment that the file names, which runs its code.
        if not {"observation_space", "action_space"} <= set(
            json.loads((data / "metadata.json").read_bytes())
        ):
            raise ValueError("its metadata.json gives no observation_space or action_space")
        import minari

        return minari.MinariDataset(data)
    except ImportError as error:
        extras = "minari,parquet" if "pyarrow" in str(error) else "minari"
        raise ValueError(f"reading {folder} needs more packages: pip install 'torchwfa[{extras}]'") from error
    except Exception as error:  # a foreign file can fail in any way
        raise ValueError(f"{folder} cannot be read as a Minari dataset: {error!r}") from error


def minari_frame(source: str, dataset: Any) -> tuple[pd.DataFrame, str | dict[str, str]]:
    """The steps; and the column of the observation, or of each sensor, named as `learn` would name it."""
    if not isinstance(dataset.action_space, spaces.Discrete | spaces.Text):
        kind = type(dataset.action_space).__name__
        raise ValueError(f"{source}: the action space is a {kind}, but must be Discrete")
    count = check_count(
        f"the number of sensors in {source}", _count(dataset.observation_space), most=MAX_SENSORS
    )
    steps = check_count(f"the number of steps in {source}", int(dataset.total_steps), most=MAX_STEPS)
    check_cells("the log's readings", steps, count)
    parts: dict[str, list[NDArray]] = defaultdict(list)
    sensors: dict[str, str] = {}
    try:
        for episode in dataset.iterate_episodes():
            length = len(episode.rewards)
            own = {
                "episode": np.full(length, episode.id), "step": np.arange(length), "action": episode.actions,
                "reward": episode.rewards, "terminated": episode.terminations,
                "truncated": episode.truncations,
            }  # fmt: skip
            for name, readings in _leaves(dataset.observation_space, episode.observations, ()):
                sensors[name] = column = f"observation_{name}" if name else "observation"
                own |= {column: readings[:-1], f"next_{column}": readings[1:]}
            for column, values in own.items():
                parts[column].append(np.reshape(values, length))
    except Exception as error:
        raise ValueError(f"{source} is damaged or cut short: {error!r}") from error
    read = sum(map(len, parts["step"])), len(parts["step"])
    if read != (steps, dataset.total_episodes):
        raise ValueError(
            f"{source} should have {steps:,} steps in {dataset.total_episodes:,} episodes, but Minari gave "
            f"{read[0]:,} in {read[1]:,}. It is damaged; or it is stored as Arrow or Parquet, from which "
            "Minari loses rows of episodes over 32,767 steps: write it with data_format='hdf5'"
        )
    frame = pd.DataFrame({column: np.concatenate(values) for column, values in parts.items()})
    return frame, sensors.get("", sensors)


def _subspaces(space: spaces.Space) -> list[tuple[Any, spaces.Space]]:
    if isinstance(space, spaces.Dict):
        return list(space.items())
    return list(enumerate(space)) if isinstance(space, spaces.Tuple) else []


def _count(space: spaces.Space) -> int:
    return sum(_count(part) for _, part in _subspaces(space)) or int(np.prod(space.shape or ()))


def _leaves(space: spaces.Space, values: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, NDArray]]:
    """Each sensor's name, and its readings [time + 1]."""
    if parts := _subspaces(space):
        for key, part in parts:
            yield from _leaves(part, values[key], (*path, key))
    else:
        array = np.asarray(values).reshape(-1, *(space.shape or ()))
        array = array.astype(np.int8) if array.dtype == bool else array
        for index in np.ndindex(array.shape[1:]):
            yield sensor_name(path + index), array[(slice(None), *index)]
