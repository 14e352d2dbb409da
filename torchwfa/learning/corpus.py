"""The E step: how often each weight of a model is expected to have been used in some strings."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.data.strings import Alphabet, Strings
from torchwfa.kernels import dense_posterior, posterior
from torchwfa.models.counts import LEAST_PROBABILITY, Counts, contexts, tally
from torchwfa.models.model import Model
from torchwfa.threads import side_by_side

BEAM = 1e-6
"""Dropping states less likely than this leaves the log-likelihood precise enough to compare models by."""

# The parts depend on the data alone, so the number of threads does not change the sums.
_PART_SIZE, _MOST_PARTS, _MOST_PART_CELLS = 300_000, 16, 2**25  # the first, in steps times states
_MESSAGE_STEPS = 12_500


class Sweep(NamedTuple):
    log_likelihood: float
    counts: Counts
    """Zeros, unless they were asked for."""
    work: float
    """Roughly, nanoseconds of one core. Unlike a clock, it reads the same on every run."""


@dataclass(frozen=True, eq=False)
class Corpus:
    """Strings of events end to end, as the kernel reads them. A position is an opening or an event."""

    alphabet: Alphabet
    text: posterior.Text

    @classmethod
    def of(cls, alphabet: Alphabet, strings: Strings) -> Corpus:
        first = strings.first._replace(midway=torch.zeros_like(strings.midway)).columns(alphabet.num_readings)
        return cls.flat(alphabet, first, strings.midway, strings.lengths, strings.symbols[strings.mask()])

    @classmethod
    def flat(
        cls, alphabet: Alphabet, first: Tensor, midway: Tensor, lengths: Tensor, symbols: Tensor
    ) -> Corpus:
        """first: [strings, factors], as `Events.columns`. midway, lengths: [strings]. symbols: [steps]."""
        events, size = alphabet.events, alphabet.num_readings
        offsets = torch.arange(first.shape[1]) * (size + 2)
        by_string = midway.long(), (first + offsets).int(), lengths.cumsum(0) - lengths, lengths
        move_of = events.action * alphabet.reward_levels.shape[1] + events.level
        rows_of = events.columns(size)
        fields = (
            *by_string,
            torch.ones(len(lengths)).float(),
            symbols.int(),
            move_of,
            (rows_of + offsets).int(),
        )
        return cls(alphabet, posterior.Text(*(field.contiguous().numpy() for field in fields)))

    def __len__(self) -> int:
        return len(self.text.lengths)

    @property
    def num_steps(self) -> int:
        """A string that is only an opening counts as one."""
        return int(self.text.lengths.clip(min=1).sum())

    @property
    def num_positions(self) -> int:
        return int(self.text.lengths.sum()) + len(self)

    def take(self, rows: slice | NDArray) -> Corpus:
        return replace(self, text=self.text.take(rows))

    def head(self, steps: int) -> Corpus:
        """The first strings: about this many steps, or all that there are."""
        return self.take(slice(max(1, steps * len(self) // self.num_steps)))

    def parts(self, count: int) -> list[Corpus]:
        """So many, or one for each string."""
        bounds = np.linspace(0, len(self), min(count, len(self)) + 1).round().astype(int)
        return [self.take(slice(*pair)) for pair in itertools.pairwise(bounds)]

    def distinct(self) -> Corpus:
        """Each different string once, with its repeats: the same counts for less work."""
        text, earliest = self.text, dict[tuple[int, bytes, bytes], int]()
        spans = zip(
            text.start.tolist(), text.first_rows, text.begins, text.begins + text.lengths, strict=True
        )
        keys = (
            (start, first.tobytes(), text.symbols[begin:end].tobytes()) for start, first, begin, end in spans
        )
        found = [earliest.setdefault(key, row) for row, key in enumerate(keys)]
        rows, repeats = np.unique(found, return_counts=True)
        return replace(self, text=text.take(rows)._replace(repeats=repeats.astype(np.float32)))

    def sweep(self, model: Model, beam: float = BEAM, *, counting: bool = True) -> Sweep:
        """One pass over the strings. States less likely than `beam`, given the past, are dropped."""
        layout, steps = _laid_out(model), int(self.text.lengths.sum())
        cells, width = layout.moves.size + layout.shown.size, layout.starts.shape[1]
        count = min(steps * width // max(_PART_SIZE, 3 * cells), _MOST_PARTS, _MOST_PART_CELLS // cells)
        parts = self.parts(1 << count.bit_length() - 1) if count > 1 else [self]
        results = side_by_side(partial(_swept, layout, beam, counting), parts)
        log_likelihoods, rows_read, sums = zip(*results, strict=True)
        totals = posterior.Sums(*(sum(field[1:], field[0]) for field in zip(*sums, strict=True)))
        step_work = (10 + width / 8) * (3 + model.num_factors) / (2 - counting)
        work = sum(rows_read) * (1 + width / 80) + (steps + 2 * len(self)) * step_work + 10 * cells + 5e5
        return Sweep(sum(log_likelihoods), _counts(model, layout, totals), work)

    def short_parts(self) -> list[Corpus]:
        """Whose messages take little memory."""
        return self.parts(1 + self.num_steps // _MESSAGE_STEPS)

    def messages(self, model: Model) -> tuple[NDArray, NDArray]:
        """The forward and backward messages [positions, width], whose product is the posterior, to scale.

        The first is the state given the past; the second, the likelihood of all from there on.
        """
        layout = _laid_out(model)
        forward, _, backward, _ = messages = _messages(layout, self.num_positions)
        if dense := dense_posterior.SWEEPS.get(layout.starts.shape[1]):
            dense(layout, self.text, _sums(layout), messages, True, True)
        else:
            posterior.messages(layout, self.text, _scratch(layout, self.text), BEAM, forward, backward)
        return forward, backward

    def sample_path(self, model: Model, rng: np.random.Generator) -> NDArray:
        """[positions]: a state for each, drawn from the posterior."""
        moves, paths = _laid_out(model).moves, []
        for part in self.short_parts():
            forward, backward = part.messages(model)
            paths.append(np.zeros(len(forward), np.int64))
            posterior.draw_path(
                moves, part.positions()[0], forward, backward, rng.random(len(forward)), paths[-1]
            )
        return np.concatenate(paths)

    def positions(self) -> tuple[NDArray, NDArray]:
        """The move that led to each [positions], or −1 at an opening; and its rows [positions, factors]."""
        text, before = self.text, self.text.lengths.cumsum() - self.text.lengths
        symbols = text.symbols[(text.begins - before).repeat(text.lengths) + np.arange(text.lengths.sum())]
        move = np.insert(text.move_of[symbols], before, -1)
        return move, np.insert(text.rows_of[symbols], before, text.first_rows, axis=0)

    def counts_along(self, path: NDArray, k: int, num_contexts: int) -> Counts:
        """As if the state at each position were known: path [positions]."""
        (num_actions, num_levels), (move, rows) = self.alphabet.reward_levels.shape, self.positions()
        (action, level), at = np.divmod(move, num_levels), np.flatnonzero(move >= 0)
        context, num_factors = contexts(num_contexts, num_actions).numpy()[action], rows.shape[1]
        cells = np.broadcast_arrays(context[:, None], rows, path[:, None])
        shown = tally(cells, (num_contexts, num_factors * (self.alphabet.num_readings + 2), k)).numpy()
        moves = tally((action[at], path[at - 1], level[at], path[at]), (num_actions, k, num_levels, k))
        start = tally((self.text.start, path[move < 0]), (2, k))
        return Counts(
            start, moves.flatten(2), *_shown_counts(shown.reshape(num_contexts, num_factors, -1, k))
        )


def _laid_out(model: Model) -> posterior.Layout:
    """In numpy, whose small operations are the quicker: most sweeps are of a small batch."""
    start, transition, termination, emission = (table.detach().numpy() for table in model.probabilities())
    (num_actions, k, _), (num_factors, num_contexts, _, size) = transition.shape, emission.shape
    shown = np.ones((num_contexts, num_factors, size + 2, k), dtype=np.float32)
    shown[:, :, :size] = emission.transpose(1, 0, 3, 2)
    # The first factor's rows also hold whether the process goes on, which saves the kernel a factor.
    shown[:, 0] *= termination[:, None, :, 0]
    shown[:, 0, size] = termination[..., 1]
    by_level = transition.reshape(num_actions, k, -1, k)
    moves, moves_back = (
        posterior.padded(by_level.transpose(axes), LEAST_PROBABILITY, k)
        for axes in ((0, 2, 1, 3), (0, 2, 3, 1))
    )
    context_rows = model.context.numpy().repeat(by_level.shape[2]) * num_factors * (size + 2)
    start, shown = (posterior.padded(table, LEAST_PROBABILITY) for table in (start, shown))
    return posterior.Layout(start, moves, moves_back, shown, context_rows)


def _swept(
    layout: posterior.Layout, beam: float, counting: bool, part: Corpus
) -> tuple[float, int, posterior.Sums]:
    sums, text, (_, k, width) = _sums(layout), part.text, layout.moves.shape
    if dense := dense_posterior.SWEEPS.get(width):
        room = min(part.num_positions, dense_posterior.TOGETHER * (int(text.lengths.max(initial=0)) + 1))
        return (
            dense(layout, text, sums, _messages(layout, room), counting, False),
            k * part.num_positions,
            sums,
        )
    log_likelihood, rows_read = posterior.sweep(layout, text, sums, _scratch(layout, text), beam, counting)
    return log_likelihood, rows_read, sums


def _sums(layout: posterior.Layout) -> posterior.Sums:
    return posterior.Sums(
        *(posterior.aligned(table.shape) for table in (layout.starts, layout.moves, layout.shown))
    )


def _messages(layout: posterior.Layout, positions: int) -> dense_posterior.Messages:
    tables = torch.empty((3, positions, layout.starts.shape[1]), dtype=torch.float32).numpy()
    return dense_posterior.Messages(tables[0], tables[1], tables[2], np.empty(dense_posterior.TOGETHER))


def _scratch(layout: posterior.Layout, text: posterior.Text) -> posterior.Scratch:
    width = layout.starts.shape[1]
    predicted, filtered = posterior.aligned((2, int(text.lengths.max(initial=0)) + 1, width))
    vector, weights = posterior.aligned((2, width))
    return posterior.Scratch(predicted, filtered, vector, np.zeros(width, np.uint32), weights)


def _counts(model: Model, layout: posterior.Layout, sums: posterior.Sums) -> Counts:
    k = model.num_states
    moves = (sums.moves_back * layout.moves_back)[..., :k].reshape(len(model.transition), -1, k)
    shown = sums.shown[:, :k].reshape(model.num_contexts, model.num_factors, -1, k)
    return Counts(_tensor(sums.starts[:, :k]), _tensor(moves.mT), *_shown_counts(shown))


def _shown_counts(shown: NDArray) -> tuple[Tensor, Tensor]:
    """[contexts, factors, N + 2, k] → those of termination, and of emission."""
    termination = np.stack([shown[:, 0, :-2].sum(axis=1) + shown[:, 0, -1], shown[:, 0, -2]], axis=2)
    return _tensor(termination), _tensor(shown[:, :, :-2].transpose(1, 0, 3, 2))


def _tensor(array: NDArray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))
