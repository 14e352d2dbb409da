"""From a block of the Hankel matrix H[u, v] = f(uv) to the automaton that fits some labelled strings best."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa import functional, kernels
from torchwfa.automata.wfa import WFA
from torchwfa.data.words import Word, pad_strings
from torchwfa.spectral.svd import full_svd

MAX_ENTRIES = 2**22
"""In a block and its shifts."""

LARGEST_GUESS = 64
_LONGEST_AFFIX = 32
# One state more must take this share off the squared error.
_GAIN_OF_A_STATE = 0.03


class Basis(NamedTuple):
    """Each begins with the empty string."""

    prefixes: list[Word]
    suffixes: list[Word]

    @staticmethod
    def commonest(words: Iterable[Word], size: int) -> Basis:
        """Each prefix comes after its own prefixes, and each suffix after its own suffixes."""
        prefixes, suffixes = Counter[Word]([()]), Counter[Word]([()])
        for word in words:
            cuts = range(min(len(word), _LONGEST_AFFIX) + 1)
            prefixes.update(word[:cut] for cut in cuts)
            suffixes.update(word[len(word) - cut :] for cut in cuts)
        return Basis(*([affix for affix, _ in own.most_common(size)] for own in (prefixes, suffixes)))

    def words(self, middle: Word) -> list[Word]:
        """u·middle·v, row by row."""
        return [(*u, *middle, *v) for u in self.prefixes for v in self.suffixes]


def middles(num_symbols: int) -> list[Word]:
    """What stands between u and v in H, and then in each shift H_σ."""
    return [(), *((symbol,) for symbol in range(num_symbols))]


def largest_basis(num_symbols: int, outputs: int) -> int:
    return math.isqrt(MAX_ENTRIES // ((num_symbols + 1) * outputs))


class Weights(NamedTuple):
    """In the order of the singular values, so that a smaller automaton is a corner of a larger."""

    beta: NDArray
    B: NDArray
    tau: NDArray
    """[k, outputs]"""

    @staticmethod
    def of(blocks: NDArray, rank: int) -> Weights:
        """blocks: H and its shifts, [1 + symbols, prefixes, suffixes, outputs].

        With H ≈ P Sᵀ split evenly from its SVD: β = P[ε], B_σ = P⁺ H_σ S⁺ᵀ and τ = S[ε].
        """
        flat, outputs = blocks.reshape(*blocks.shape[:2], -1), blocks.shape[3]
        if not flat[0].any():
            return Weights(np.zeros(1), np.zeros((len(blocks) - 1, 1, 1)), np.zeros((1, outputs)))
        U, D, V = full_svd(flat[0], rank)
        root = np.sqrt(D)
        return Weights(U[0] * root, (U / root).T @ flat[1:] @ (V / root), (V[:outputs] * root).T)

    @property
    def k(self) -> int:
        return len(self.beta)

    def truncated(self, k: int) -> Weights:
        return Weights(self.beta[:k], self.B[:, :k, :k], self.tau[:k])

    def padded(self, k: int, rng: np.random.Generator) -> Weights:
        """The same function on k states. No string reaches the new ones, but a gradient does."""
        if k == self.k:
            return self
        old, B = self.k, rng.normal(scale=0.5 * k**-0.5, size=(len(self.B), k, k)) / len(self.B)
        tau = rng.normal(scale=k**-0.5, size=(k, self.tau.shape[1]))
        B[:, :old, :old], B[:, :old, old:], tau[:old] = self.B, 0, self.tau
        return Weights(np.pad(self.beta, (0, k - old)), B, tau)

    def to_wfa(self, dtype: torch.dtype, *, scalar: bool) -> WFA:
        beta, B, tau = (torch.from_numpy(own).to(dtype) for own in self)
        return WFA.from_tensors(beta, B, tau[:, 0] if scalar else tau)


class Judge:
    """Scores automata by the log of their squared error over the labels' variance, plus a price for size."""

    def __init__(self, words: list[Word], labels: NDArray, num_symbols: int, dtype: torch.dtype) -> None:
        """labels: [strings, outputs], as precise as `dtype`."""
        self._strings, self._num_symbols = pad_strings(words), num_symbols
        self._scale = float(np.abs(labels).max()) or 1.0
        self._labels = torch.from_numpy(labels / self._scale)
        precision = max(100 * torch.finfo(dtype).eps, 1e-9)
        self._rounding = precision**2 * (float(self._labels.square().mean()) or 1.0)
        self._variance = float(self._labels.var(dim=0, correction=0).mean()) + self._rounding

    def score(self, weights: Weights, fitted: float = math.inf) -> float:
        """fitted: how many numbers the weights were fitted to, if these labels are among them."""
        beta, B, tau = map(torch.from_numpy, weights)
        # The loop, since the fused scan would be compiled afresh for many of the sizes tried.
        last, log_scale = kernels.scan(beta, B, *self._strings, every_step=False, backend="loop")
        f = functional.times_exp(last @ tau, log_scale)  # `forward` would warn of a candidate that overflows
        return self._priced(float((f / self._scale - self._labels).square().mean()), weights.k, fitted)

    def perfect(self, k: int, fitted: float = math.inf) -> float:
        """The score of k states with no error, which no more states can beat."""
        return self._priced(0.0, k, fitted)

    def _priced(self, error: float, k: int, fitted: float) -> float:
        # As in BIC, but without limit as the free weights become enough to fit anything.
        free = k * (1 + (self._num_symbols - 1) * k + self._labels.shape[1])
        if free >= fitted:
            return math.inf
        overfit = free * math.log(fitted) / (fitted - free) if fitted < math.inf else 0.0
        return math.log(max(error, self._rounding) / self._variance) + overfit + _GAIN_OF_A_STATE * k
