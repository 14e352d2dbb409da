"""An agent's model and policy in pomdp-solve's files: .pomdp, .alpha and .pg."""

import json
import re
import unicodedata
from collections.abc import Generator, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from torchwfa.checks import check_cells
from torchwfa.envs.pomdp import MAX_OUTCOMES
from torchwfa.formats.pomdp_file import NAME_NOTE
from torchwfa.models.model import OPENING, Model
from torchwfa.planning.graphs.rollouts import Rollouts
from torchwfa.planning.graphs.table import Graph

_KEYWORDS = """discount values states actions observations t o r uniform identity reward cost start include
exclude reset"""
_LONGEST_NAME = 60
# Shares of the return. Less is not worth the extra states.
_ENDING_MATTERS, _OPENING_MATTERS = 1e-5, 1e-3


class Layout:
    """The states and observations of the files, which hold no first observation and no end.

    The model's states come first. Where episodes open with a reading that matters, there follow a copy of
    each that has just shown it, and `begin`. Where they end, the last state and observation are `end`.
    """

    def __init__(self, rollouts: Rollouts) -> None:
        self.model = model = rollouts.model
        self._rollouts, self._k = rollouts, model.num_states
        gain = rollouts.first_value - (rollouts.vectors @ model.beta).max()
        self.opens = bool(gain > _OPENING_MATTERS * abs(rollouts.first_value) + 1e-12)
        self.ends = bool(
            (1 - model.transitions.sum(axis=2)).max() > _ENDING_MATTERS * (1 - self._rollouts.gamma)
        )
        self._digits, self._chances = self._rollouts.columns.listed(opening=self.opens)
        self.observations = [_observation_name(model, own) for own in self._digits]
        self.observations += ["end"] * self.ends
        self.states = [f"s{s}" for s in range(self._k)]
        if self.opens:
            self.states += [*(f"first-{name}" for name in self.states), "begin"]
        self.states += ["end"] * self.ends

    def pomdp(self, most: int) -> Iterator[str]:
        """The lines of the model's file, if it has at most this many numbers."""
        model, (start, T, O, R) = self.model, self._tables()
        check_cells("the file", int(np.count_nonzero(T) + np.count_nonzero(O)), limit=most)
        steps = ((T > 0).sum(axis=1) * (O > 0).sum(axis=2)).sum()
        check_cells("the list of this model's possible steps", steps, limit=MAX_OUTCOMES)
        yield "# The model behind a torchwfa agent. Rewards are expected ones, and a cost is negative."
        if self.opens:
            yield "# Episodes open with an observation. Any action in `begin` shows it, and earns nothing,"
            yield "# so a return from `begin` is the discount times the return from the first real action."
        if self.ends:
            yield "# An episode that has ended stays in `end`, and earns nothing more."
        yield f"discount: {self._rollouts.gamma!r}\nvalues: reward\nstates: {' '.join(self.states)}"
        actions = yield from _declared("actions", model.names.actions)
        observations = yield from _declared("observations", self.observations)
        yield f"start: {_numbers(start)}"
        for a, action in enumerate(actions):
            yield from _rows(f"T: {action}", T[a], self.states, self.states)
            yield from _rows(f"O: {action}", O[a], self.states, observations)
            yield ""
            for s in np.flatnonzero(R[:, a]):
                yield f"R: {action} : {self.states[s]} : * : * {R[s, a]:.17g}"

    def alpha(self, graph: Graph | None, most: int) -> Iterator[str]:
        """Every vector of the agent's; then, with a graph, again for each further node that follows it."""
        rollouts = self._rollouts
        plans = np.arange(len(rollouts.vectors)) if graph is None else self._lines(graph)[0]
        check_cells("the file", len(plans), len(self.states), limit=most)
        vectors, actions = rollouts.vectors[plans], rollouts.vector_actions[plans].tolist()
        if self.opens:
            # One more vector is the best in `begin`, and nowhere else.
            value = self._rollouts.gamma * self._rollouts.first_value
            worse = min(vectors.min(), value) - 1
            vectors = np.pad(np.tile(vectors, 2), (0, 1), constant_values=worse)
            vectors[-1, -1], actions = value, [*actions, 0]
        for action, vector in zip(actions, np.pad(vectors, ((0, 0), (0, int(self.ends)))), strict=True):
            yield f"{action}\n{_numbers(vector)}\n"

    def pg(self, graph: Graph) -> Iterator[str]:
        plans, line_of = self._lines(graph)
        columns = np.ravel_multi_index(tuple(self._digits.T), [size + 1 for size in self.model.names.sizes])
        rows = dict(zip(line_of.tolist(), line_of[graph.successors[:, columns]].tolist(), strict=True))
        actions = self._rollouts.vector_actions[plans].tolist()
        if self.opens:
            rows[len(plans)], actions = line_of[graph.starts[columns]].tolist(), [*actions, 0]
        for line, action in enumerate(actions):
            # A node that is never reached stays put: pomdp-tools refuses "-" for a possible observation.
            reached = rows.get(line, [])
            targets = reached + [line] * (len(self.observations) - len(reached))
            yield f"{line} {action}  {' '.join(map(str, targets))}"

    def _lines(self, graph: Graph) -> tuple[NDArray, NDArray]:
        """The plan on each line, and each node's line. Node 0 is the first of its plan, so it wins ties."""
        count, again = len(self._rollouts.vectors), np.ones(len(graph.plans), dtype=bool)
        again[np.unique(graph.plans, return_index=True)[1]] = False
        lines = np.where(again, count + again.cumsum() - 1, graph.plans)
        return np.append(np.arange(count), graph.plans[again]), lines

    def _tables(self) -> tuple[NDArray, ...]:
        """start [n], T [actions, n, n], O [actions, n, observations] and R [n, actions]."""
        model, k, n, seen = self.model, self._k, len(self.states), len(self._digits)
        num_actions, real = len(model.transitions), k * (1 + self.opens)
        check_cells("the model's T or O", num_actions, n, max(n, seen), limit=2**25)
        start, T, R = np.zeros(n), np.zeros((num_actions, n, n)), np.zeros((n, num_actions))
        O = np.zeros((num_actions, n, len(self.observations)))
        T[:, :real, :k] = np.tile(model.transitions, (1, 1 + self.opens, 1))
        R[:real] = np.tile(model.rewards, (1 + self.opens, 1))
        O[:, :k, :seen] = self._chances[:OPENING].mT
        if self.opens:
            start[real], T[:, real, k:real], O[:, real, 0] = 1, model.beta, 1
            O[:, k:real, :seen] = self._chances[OPENING].T
        else:
            start[:k] = model.beta
        if self.ends:
            T[..., -1], O[:, -1, -1] = (1 - T.sum(axis=2)).clip(min=0), 1
        return start, T / T.sum(axis=2, keepdims=True), O, R


def _observation_name(model: Model, digits: NDArray) -> str:
    names = model.names
    readings = [(*own, "missing")[digit] for own, digit in zip(names.readings, digits, strict=True)]
    return (
        ", ".join(map(" ".join, zip(names.sensors, readings, strict=True))) if names.sensors else readings[0]
    )


def _declared(kind: str, names: Sequence[str]) -> Generator[str, None, Sequence[str]]:
    """A line of the preamble, and a note of each name that the format cannot hold. Returns its words."""
    if list(names) == list(map(str, range(len(names)))):
        yield f"{kind}: {len(names)}"
        return names
    words, taken = [], set()
    for index, name in enumerate(names):
        plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
        word = re.sub(r"[^\w-]+", "_", plain).strip("_")[:_LONGEST_NAME]
        if not word[:1].isalpha() or word.lower() in _KEYWORDS.split():
            word = f"{kind[0]}_{word}"
        while word in taken:
            word += f"_{index}"
        # A reading may itself be called "end" or "missing", and then ours needs another name.
        if word != name and name not in names[:index]:
            yield f"{NAME_NOTE} {kind} {word} {json.dumps(name)}"
        words.append(word)
        taken.add(word)
    yield f"{kind}: {' '.join(words)}"
    return words


def _rows(entry: str, table: NDArray, rows: Sequence[str], columns: Sequence[str]) -> Iterator[str]:
    yield ""
    for name, row in zip(rows, table, strict=True):
        if 8 * np.count_nonzero(row) > len(row):
            yield f"{entry} : {name}\n{_numbers(row)}"
        else:
            yield from (
                f"{entry} : {name} : {columns[j]} {row[j]:.17g}" for j in np.flatnonzero(row).tolist()
            )


def _numbers(row: NDArray) -> str:
    return " ".join(f"{number:.17g}" for number in row.tolist())
