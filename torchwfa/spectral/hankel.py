"""The Hankel matrix of the windows around every position of every string."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from torchwfa.data.strings import Alphabet, Strings

_WINDOW = 3
_MAX_STEPS = 2_000_000
# A longer window that is rarer than this adds more noise than signal.
_LEAST_COUNT = 10
_MOST_WINDOWS = 5000
_SHRINKAGE = 10


class Hankel:
    """H[u, v] = Σ_t [the past at t ends in u] · [the future at t begins with v].

    Pasts and futures are 0 to 3 events long, and the empty one comes first. Futures are weighted as if
    their actions were uniform. Rows and columns are whitened: scaled by 1/√(count + c).

    Attributes:
        pasts: [positions, rows]. A string of n events has n + 1 positions.
        futures: [positions, columns]
        matrix: [rows, columns]
    """

    def __init__(self, alphabet: Alphabet, strings: Strings) -> None:
        strings = strings.head(_MAX_STEPS)
        self.alphabet = alphabet
        sizes, mask = strings.lengths.numpy() + 1, strings.mask().numpy()
        self.string = np.repeat(np.arange(len(sizes)), sizes)
        """[positions]: the string that each is in."""
        self.openings, self.opening_kinds = sizes.cumsum() - sizes, strings.starts.numpy()
        """[strings]: each one's first position, and how it begins."""
        index = np.arange(len(self.string)) - self.openings[self.string]
        self.steps = np.flatnonzero(index < sizes[self.string] - 1)
        """[steps]: the positions that an event follows."""
        self.symbols = strings.symbols.numpy()[mask]
        """[steps]: that event."""

        ahead, weight = np.full(len(index), -1), np.zeros(len(index))
        ahead[self.steps] = self.symbols
        behind = np.roll(ahead, 1)
        behind[self.openings] = alphabet.num_events + self.opening_kinds
        window, self._usable = self._uncensored(sizes, index)
        weight[self.steps] = strings.ratios.numpy()[mask] * self._reading_weights()
        self._ahead, self._weight = ahead, weight

        self.pasts = _windows(behind, np.ones(len(index)), index + 1, -1, _WINDOW)
        self.futures = _windows(ahead, weight, sizes[self.string] - 1 - index, 1, window)
        self.matrix = (self.pasts[self._usable].T @ self.futures[self._usable]).tocsr()

    def empty_future(self) -> NDArray:
        """H[:, ε], without the column's scale: [rows]."""
        return self.pasts.T @ self._usable.astype(float)

    def shifts(self, left: NDArray, right: NDArray) -> NDArray:
        """leftᵀ H_σ right for each event, [events, k, k], where H_σ[u, v] = H[u, σv] / Π is never built."""
        positions = np.flatnonzero(self._usable & (self._weight > 0))
        positions = positions[np.argsort(self._ahead[positions], kind="stable")]
        counts = np.bincount(self._ahead[positions], minlength=self.alphabet.num_events)
        weights, ends = self.alphabet.num_actions * self._weight[positions, None], counts.cumsum()
        pasts, futures = self.pasts[positions], self.futures[positions + 1].multiply(weights).tocsr()
        return np.stack(
            [(pasts[a:b] @ left).T @ (futures[a:b] @ right) for a, b in zip(ends - counts, ends, strict=True)]
        )

    def start_rows(self, right: NDArray) -> NDArray:
        """The expected future, times `right`, for each row of `ProcessWFA.starts`: [observations + 2, k]."""
        num_observations, usable = self.alphabet.num_observations, self._usable[self.openings]
        kinds, rows = self.opening_kinds[usable], self.futures[self.openings[usable]] @ right
        starts = np.zeros((num_observations + 2, right.shape[1]))
        np.add.at(starts, kinds, rows)
        starts[-1] = (self._usable / self._usable.sum()) @ self.futures @ right
        begun, seen = (kinds <= num_observations).sum(), (kinds < num_observations).sum()
        starts[-2] = starts[:-1].sum(axis=0) / begun if begun else starts[-1]
        starts[:-2] /= max(seen, 1)
        return starts

    def noise(self) -> sparse.csr_array:
        """The even strings' share of H less the odd strings': a matrix with H's noise and no signal."""
        sign = np.where(self.string % 2, -1.0, 1.0) * self._usable
        even, odd = (sign > 0).sum(), (sign < 0).sum()
        if even and odd:
            sign *= np.where(sign > 0, odd / even, even / odd) ** 0.5
        return (self.pasts.T @ self.futures.multiply(sign[:, None])).tocsr()

    def _uncensored(self, sizes: NDArray, index: NDArray) -> tuple[int, NDArray]:
        """The futures' length, and the positions [positions] whose shifted future was not cut short."""
        last = self.alphabet.events.observation.numpy()[self.symbols[(sizes - 1).cumsum() - 1]]
        ended = last == self.alphabet.num_observations
        # Many logs lack the last reading; that is a shorter string, not a reading missed at random.
        unread = (last == self.alphabet.num_observations + 1) & (sizes > 2)
        known = np.where(ended, sizes + _WINDOW, sizes - 1 - unread)[self.string]
        window = int(np.clip(np.median(known) // 2, 0, _WINDOW))
        return window, (index + window < known) & (index < sizes[self.string] - 1)

    def _reading_weights(self) -> NDArray:
        """[steps]: 0 for a missing reading, and more than 1 for the others, to make up for it."""
        action, observation, _ = (field.numpy()[self.symbols] for field in self.alphabet.events)
        missing = observation > self.alphabet.num_observations
        read = observation < self.alphabet.num_observations
        counted, size = self._usable[self.steps], self.alphabet.num_actions
        lost, kept = np.bincount(action, missing & counted, size), np.bincount(action, read & counted, size)
        return np.where(read, 1 + (lost / kept.clip(min=1))[action], ~missing)


def _windows(
    symbol: NDArray, weight: NDArray, room: NDArray, direction: int, longest: int
) -> sparse.csr_array:
    """Whitened indicators [positions, windows] of the common windows that run one way from each position.

    symbol, weight: [positions], those of the nearest event. room: [positions], how many events there are.
    """
    num_positions, base = len(symbol), symbol.max() + 1
    positions = np.arange(num_positions)
    word = np.zeros(num_positions, dtype=np.int64)
    value = np.ones(num_positions)
    blocks = [_indicators(positions, word, value, num_positions)]
    for length in range(1, longest + 1):
        fits = room[positions] >= length
        positions, word, value = positions[fits], word[fits], value[fits]
        newest = positions + direction * (length - 1)
        _, word, counts = np.unique(word * base + symbol[newest], return_inverse=True, return_counts=True)
        common = np.zeros(len(counts), dtype=bool)
        common[np.argsort(-counts, kind="stable")[:_MOST_WINDOWS]] = True
        common &= counts >= (_LEAST_COUNT if length > 1 else 1)
        kept = common[word]
        positions = positions[kept]
        word = (common.cumsum() - 1)[word[kept]]
        value = (value * weight[newest])[kept]
        blocks.append(_indicators(positions, word, value, num_positions))
    return sparse.hstack(blocks, format="csr")


def _indicators(positions: NDArray, word: NDArray, value: NDArray, num_positions: int) -> sparse.csr_array:
    scale = (np.bincount(word, value**2) + _SHRINKAGE) ** -0.5
    return sparse.csr_array((value * scale[word], (positions, word)), shape=(num_positions, len(scale)))
