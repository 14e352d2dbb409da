"""Where a log supports a policy and where it does not, in numbers and in words."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.data.names import PLAIN, Names
from torchwfa.data.strings import Alphabet, Strings
from torchwfa.evaluation.model_based import Occupancy
from torchwfa.models.process import ProcessWFA
from torchwfa.planning.pessimism import rarity
from torchwfa.policies.estimate import Coverage

FEWEST_VISITS = 30
_NOTABLE_USE, _MOST_NAMED, _MOST_SENSORS_NAMED = 0.01, 3, 2
_MOST_STEPS, _PART_CELLS = 2_000_000, 2**22


class Support:
    """What the log shows of each of an automaton's states. A signed state counts by its size."""

    def __init__(
        self, wfa: ProcessWFA, names: Names, alphabet: Alphabet, strings: Strings, steps: int
    ) -> None:
        """steps: those of the whole log, of which the strings may be a sample."""
        self._names, k, sample = names, wfa.num_states, strings.head(_MOST_STEPS)
        size, columns = alphabet.num_readings, alphabet.events.columns(alphabet.num_readings)
        visits, after = torch.zeros(2, alphabet.num_actions, k, dtype=torch.float64)
        shown = visits.new_zeros(len(alphabet.factor_sizes), size + 2, k)
        responses = visits.new_zeros(*shown.shape[:2], alphabet.num_actions)
        for part in sample.batches(_PART_CELLS // max(k, len(shown))):
            scanned = wfa.scan_events(alphabet.events, part.first, part.symbols, part.lengths)[0]
            states, mask = scanned.abs().double(), part.mask()
            events = alphabet.events.take(part.symbols[mask])
            arrived = states[:, 1:][mask]
            visits.index_add_(0, events.action, states[:, :-1][mask])
            after.index_add_(0, events.action, arrived)
            before = torch.cat([part.first.columns(size)[:, None], columns[part.symbols[:, :-1]]], 1)
            index = torch.arange(len(shown)), before[mask], events.action[:, None]
            responses.index_put_(index, responses.new_ones(()), accumulate=True)
            for table, readings in zip(shown, events.columns(size).T, strict=True):
                table.index_add_(0, readings, arrived)
        scale = steps / sample.num_steps
        self._visits = scale * visits.T.numpy()  # [k, actions]: the steps that left each state
        self._after = after.numpy()  # [actions, k]: those that led to it
        self._shown = shown[:, :-2].numpy() + 1e-9  # [factors, N, k]: what was read there
        # [factors, N + 1, actions]: the actions that followed each reading, or a missing one
        self._responses = scale * np.delete(responses.numpy(), size, axis=1)

    def coverage(self, use: NDArray) -> Coverage:
        """use: [k, actions], the policy's share of steps."""
        return Coverage(self._visits.tolist(), use.tolist(), (self._visits >= FEWEST_VISITS).tolist())

    def departures(self, occupancy: Occupancy) -> NDArray:
        """[factors, N + 1, actions]: the share of steps that answer a reading as the logger seldom did.

        States can hide this: a logger that repairs at the first alarm never shows what ignoring one leads to,
        though it often runs a worn machine unawares.
        """
        thinness = 1 / (1 + (self._responses / FEWEST_VISITS) ** 2)
        return np.asarray(occupancy.responses * rarity(self._responses) * thinness)

    def warnings(self, occupancy: Occupancy) -> list[str]:
        """The thinly logged steps that the policy takes, and those that it passes over where it often is."""
        thin, use, departures = self._visits < FEWEST_VISITS, occupancy.use, self.departures(occupancy)
        taken, departing = use * thin, departures.sum(axis=(1, 2))
        shunned = thin & (use < _NOTABLE_USE) & ~thin.all(axis=1, keepdims=True)
        passed = use.sum(axis=1, keepdims=True) * shunned
        found = []
        if departing.max() >= _NOTABLE_USE:
            named = departures * (departing >= _NOTABLE_USE)[:, None, None]
            found.append(
                "The policy answers some readings in a way that the logger seldom did, so the log says "
                f"little of where that leads. Try these out first: {_listed(named, self._response)}."
            )
        if taken.sum() >= _NOTABLE_USE:
            found.append(
                f"{taken.sum():.0%} of the policy's steps are ones that the log shows fewer than "
                f"{FEWEST_VISITS} times. Log more of these before relying on it: "
                f"{_listed(taken, self._step)}."
            )
        if passed.max() >= _NOTABLE_USE:
            found.append(
                "The policy passes over steps that the log hardly shows, and one of them may be better. "
                f"To find out, log more of these: {_listed(passed * (passed >= _NOTABLE_USE), self._step)}."
            )
        return found

    def _response(self, factor: int, reading: int, action: int) -> str:
        taken, times = self._names.actions[action], self._responses[factor, reading, action]
        return f"'{taken}' after {self._reading(factor, reading)}, logged {times:.0f} times"

    def _step(self, state: int, action: int) -> str:
        """A state is known by the action that most often leads there, and the readings that set it apart."""
        own, usual = self._shown[..., state], self._shown.sum(axis=2)
        own, usual = (table / table.sum(axis=1, keepdims=True) for table in (own, usual))
        telling = np.argsort(-(own * np.log(own / usual)).sum(axis=1), kind="stable")[:_MOST_SENSORS_NAMED]
        seen = " and ".join(self._reading(factor, own[factor].argmax()) for factor in telling)
        taken, last = (self._names.actions[a] for a in (action, self._after[:, state].argmax()))
        return (
            f"'{taken}' in state {state} (usually after '{last}', with {seen}), "
            f"logged about {self._visits[state, action]:.0f} times"
        )

    def _reading(self, factor: int, reading: int) -> str:
        """One factor may hold several sensors' readings, as its digits."""
        names = self._names
        sensors = [factor] if len(self._shown) > 1 else range(len(names.sizes))
        labels = [(names.sensors or [PLAIN])[j] for j in sensors]
        if reading == self._shown.shape[1]:
            return f"a missing {' or '.join(labels)}"
        digits = np.unravel_index(reading, [names.sizes[j] for j in sensors])
        readings = (names.readings[j][digit] for j, digit in zip(sensors, digits, strict=True))
        return " and ".join(f"{label} '{own}'" for label, own in zip(labels, readings, strict=True))


def _listed(weights: NDArray, describe: Callable[..., str]) -> str:
    """The weightiest entries, each described from its indices."""
    order = np.argsort(-weights, axis=None, kind="stable")[:_MOST_NAMED]
    order = order[weights.flat[order] >= weights.max() / 10]
    return "; ".join(map(describe, *np.unravel_index(order, weights.shape)))
