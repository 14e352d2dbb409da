"""Spectral starts for both parametrisations, and `spectral_init`."""

import numpy as np
import torch

from torchwfa.automata.signed import SignedWFA
from torchwfa.automata.stochastic import Tables
from torchwfa.automata.wfa import WFA
from torchwfa.checks import MAX_LEARNED_STATES, check_choice, check_count
from torchwfa.data.strings import Alphabet, Strings, encode
from torchwfa.data.trajectories import Trajectories
from torchwfa.spectral.clustering import cluster_counts
from torchwfa.spectral.hankel import Hankel
from torchwfa.spectral.offsets import fit_reward_offsets
from torchwfa.spectral.recovery import recover
from torchwfa.spectral.svd import truncated_svd

_LARGEST_GUESS = 48
# The noise's top singular value is itself an estimate.
_NOISE_MARGIN = 1.05
# Probabilities sum to 1, so ρ(M) ≤ 1 but for rounding.
_LARGEST_RADIUS = 1 + 1e-4


def spectral_init(
    data: Trajectories, num_states: int | None = None, method: str = "svd", *, seed: int = 0
) -> WFA:
    """Algorithm 1: the signed automaton for g(h) = E[reward | h] · P(h) under the uniform policy.

    Symbols are action · len(data.observations) + observation. By default there is a state for each
    singular value that stands above the sampling noise. States that the data cannot support, so that
    the automaton's value would diverge, are left idle.
    """
    check_choice("method", method, ("svd",))
    check_states(num_states)
    spectrum = Spectrum(*encode(data), seed, num_states or 0)
    k = num_states or spectrum.rank
    signed = spectrum.signed_start(rank=k, num_states=k)
    return WFA.from_tensors(signed.beta, signed.B, signed.tau)


def check_states(num_states: int | None) -> None:
    if num_states is not None:
        check_count("the number of states", num_states, most=MAX_LEARNED_STATES)


class Spectrum:
    """The SVD of some strings' Hankel matrix.

    Attributes:
        rank: how many singular values stand above the sampling noise.
    """

    def __init__(self, alphabet: Alphabet, strings: Strings, seed: int, least_rank: int = 0) -> None:
        self._alphabet, self._strings = alphabet, strings
        self._rng = np.random.default_rng(check_count("seed", seed, least=0))
        self._hankel = Hankel(alphabet, strings)
        self._svd = truncated_svd(self._hankel.matrix, max(least_rank, _LARGEST_GUESS), self._rng)
        noise = truncated_svd(self._hankel.noise(), 1, self._rng).D.sum()
        self.rank = max(1, int((self._svd.D > _NOISE_MARGIN * noise).sum()))

    def signed_start(self, rank: int, num_states: int) -> SignedWFA:
        """An automaton on the leading singular vectors: `rank` of them, or as many as keep it stable."""
        alphabet = self._alphabet
        starts, operators, unit = map(torch.from_numpy, recover(self._hankel, self._svd.truncated(rank)))
        # The solution at a lower rank is a corner of this one.
        for r in range(len(unit), 0, -1):
            wfa = SignedWFA(alphabet.num_observations, num_states, alphabet.reward_levels)
            wfa.load_weights(starts[:, :r], alphabet.events, operators[:, :r, :r], unit[:r])
            if torch.linalg.eigvals(wfa.B.detach().sum(dim=0)).abs().max() <= _LARGEST_RADIUS:
                break
        fit_reward_offsets(wfa, alphabet, self._strings)
        return wfa

    def stochastic_start(self, num_states: int) -> Tables:
        """Counts between clusters of pasts."""
        return cluster_counts(self._hankel, self._svd.truncated(self.rank + 2), num_states, self._rng)
