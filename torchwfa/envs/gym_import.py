"""Any Gymnasium environment, as one of ours."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from torchwfa.checks import check_count
from torchwfa.data.trajectories import MAX_REWARD
from torchwfa.envs.environment import Environment, Episodes, Step, blank
from torchwfa.envs.spaces import Layout

Source = Environment | str | Callable[[], gymnasium.Env] | gymnasium.Env
"""One of ours; or a Gymnasium id, a function that makes a Gymnasium environment, or one already made."""

COPIES, MOST_COPIES = 64, 4096


class SimulatorError(RuntimeError):
    """The user's environment raised an exception, which is this one's cause."""


@contextlib.contextmanager
def opened(source: Source, copies: int = COPIES) -> Iterator[Environment]:
    """The source as an Environment. Any copies that were made of it are closed at the end."""
    check_count("copies", copies, most=MOST_COPIES)
    if isinstance(source, Environment):
        yield source
    elif isinstance(source, gymnasium.Env):
        yield _Copies(lambda: source, 1)
    else:
        with contextlib.ExitStack() as closing:
            yield _Copies(lambda: closing.enter_context(_closed_after(_made(source))), copies)


def made_by_id(name: str, **options: Any) -> gymnasium.Env:
    try:
        # `Layout` makes the checks that matter here, and names the step.
        return gymnasium.make(name, **{"disable_env_checker": True} | options)
    except (gymnasium.error.Error, ModuleNotFoundError, TypeError) as error:
        raise ValueError(f"Gymnasium cannot make {name!r}: {error}") from error


@contextlib.contextmanager
def _closed_after(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    try:
        yield env
    finally:
        try:
            env.close()
        except Exception as error:  # it must not cost the result, or hide an earlier error
            warnings.warn(f"closing the environment raised {error!r}", stacklevel=1)


def _made(source: Any) -> gymnasium.Env:
    env = made_by_id(source) if isinstance(source, str) else source() if callable(source) else source
    if not isinstance(env, gymnasium.Env):
        raise ValueError(
            "expected a POMDP, a built-in environment, a Gymnasium id, or a function that makes one "
            f"Gymnasium environment; got {type(env).__name__}"
        )
    return env


class _Copies(Environment):
    """Copies of one environment, stepped in turn. Each is seeded once, as Gymnasium intends."""

    discount = None

    def __init__(self, make: Callable[[], gymnasium.Env], copies: int) -> None:
        self._make, self._copies, self._seeded = make, [make()], 0
        self.layout = Layout(self._copies[0].observation_space, self._copies[0].action_space)
        self._names, self.steps_taken = self.layout.names, 0
        # A function may hand back the same environment every time.
        if copies > 1 and (second := make()).unwrapped is not self._copies[0].unwrapped:
            self._copies.append(second)
        self._most_at_once = copies if len(self._copies) > 1 else 1

    def _begin(self, batch_size: int, rng: np.random.Generator, averaged: bool) -> Episodes:
        self._copies += [self._make() for _ in range(batch_size - len(self._copies))]
        seeds = [None] * self._seeded + rng.integers(2**31, size=max(0, batch_size - self._seeded)).tolist()
        self._seeded = len(seeds)
        return _Episodes(self, self._copies[:batch_size], seeds)

    def _may_end_after(self, steps: int) -> bool:
        limit = getattr((env := self._copies[0]).spec, "max_episode_steps", None)
        if env.has_wrapper_attr("_max_episode_steps"):  # a TimeLimit around an environment with no spec
            limit = env.get_wrapper_attr("_max_episode_steps")
        return limit is None or limit > steps

    def _to_stored(self) -> dict[str, Any]:
        generators = (getattr(env.np_random, "bit_generator", None) for env in self._copies[: self._seeded])
        states = [own.state if isinstance(own, np.random.PCG64) else None for own in generators]
        return {"generators": states, "steps": self.steps_taken}

    def _restore(self, stored: dict[str, Any]) -> None:
        """Any generator besides Gymnasium's `np_random` gets a new seed, so that it repeats nothing."""
        self.steps_taken, states = stored["steps"], stored["generators"]
        self._begin(len(states), np.random.default_rng(self.steps_taken), False)
        for env, state in zip(self._copies, states, strict=False):
            if state is not None:
                env.np_random.bit_generator.state = state


def _masker(env: gymnasium.Env) -> Callable[[], Any] | None:
    """The method by which sb3-contrib asks for a mask."""
    return env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None


class _Episodes(Episodes):
    first: NDArray

    def __init__(self, owner: _Copies, copies: list[gymnasium.Env], seeds: list[int | None]) -> None:
        self._owner, self._copies, self._time = owner, copies, 0
        self._ended = np.zeros(len(copies), dtype=bool)
        self.truncated = self._ended.copy()
        shown, self._maskers = [], [_masker(env) for env in copies]
        for i, (env, seed) in enumerate(zip(copies, seeds, strict=False)):
            seen, info = self._call(partial(env.reset, seed=seed), 2)
            shown.append(seen)
            self._read_mask(i, info)
        self.first = self._readings(shown)

    def step(self, action: NDArray) -> Step:
        running, values = np.flatnonzero(~self._ended), self._owner.layout.actions.values(action)
        observation = np.empty_like(self.first)
        blank(observation, self._ended)
        reward, terminated, shown = np.zeros(len(action)), np.zeros(len(action), dtype=bool), []
        self._time, self.allowed = self._time + 1, None
        for i in running.tolist():
            self._owner.steps_taken += 1
            seen, paid, terminated[i], self.truncated[i], info = self._call(
                self._copies[i].step, 5, values[i]
            )
            reward[i] = self._checked_reward(paid)
            shown.append(seen)
            if not (terminated[i] or self.truncated[i]):
                self._read_mask(i, info)
        if shown:
            observation[running] = self._readings(shown)
        self._ended |= terminated | self.truncated
        return Step(observation, reward, terminated)

    def _read_mask(self, copy: int, info: Any) -> None:
        given, actions = (
            info.get("action_mask") if isinstance(info, dict) else None,
            self._owner.layout.actions,
        )
        if given is None and (masker := self._maskers[copy]) is not None:
            (given,) = self._call(lambda: [masker()], 1)
        if given is None:
            return
        if (mask := actions.mask(given)) is None or not mask.any():
            fault = "must have a 1 or a 0 for each action" if mask is None else "allows no action"
            raise ValueError(f"{self._where()}: the action mask {given!r:.200} {fault}")
        if self.allowed is None:
            self.allowed = np.ones((len(self._copies), len(actions.names)), dtype=bool)
        self.allowed[copy] = mask

    def _call(self, method: Callable[..., Any], size: int, *arguments: Any) -> tuple:
        try:
            result = method(*arguments)
        except Exception as error:
            raise SimulatorError(f"{self._where()}: the environment raised {error!r}") from error
        if not isinstance(result, tuple | list) or len(result) != size:
            raise ValueError(
                f"{self._where()}: Gymnasium's reset returns (observation, info), and step returns "
                f"(observation, reward, terminated, truncated, info); got {result!r:.200}"
            )
        return tuple(result)

    def _checked_reward(self, paid: Any) -> float:
        try:
            reward = float(paid)
        except (TypeError, ValueError):
            reward = math.nan
        if not abs(reward) <= MAX_REWARD:
            raise ValueError(
                f"{self._where()}: the reward is {paid!r}, but must be a number within ±{MAX_REWARD:g}"
            )
        return reward

    def _readings(self, shown: list[Any]) -> NDArray:
        layout = self._owner.layout
        if (readings := layout.readings(shown)) is None:
            wrong = next(i for i, seen in enumerate(shown) if layout.readings([seen]) is None)
            raise ValueError(
                f"{self._where(len(shown) - 1 - wrong)}: the observation {shown[wrong]!r} is outside the "
                f"declared space, {self._copies[0].observation_space}"
                + ", or holds an infinity; give NaN for a reading that is missing"
                * bool(layout.names.gauges)
            )
        return readings.reshape(len(shown), *layout.names.observation_shape)

    def _where(self, steps_ago: int = 0) -> str:
        if not self._time:
            return f"at a reset, after step {self._owner.steps_taken}"
        return f"at step {self._owner.steps_taken - steps_ago} of the run (step {self._time} of its episode)"
