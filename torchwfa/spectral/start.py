"""The spectral start, and `spectral_init`."""

from functools import partial

import numpy as np
import torch

from torchwfa.automata.wfa import WFA
from torchwfa.checks import MAX_LEARNED_STATES, check_choice, check_count
from torchwfa.data.encoding import encode, joined
from torchwfa.data.events import Events
from torchwfa.data.shard import WHOLE, Shard
from torchwfa.data.strings import Alphabet, Strings
from torchwfa.data.trajectories import Trajectories
from torchwfa.models.signed import SignedWFA
from torchwfa.spectral import hankel
from torchwfa.spectral.projection import MAX_SIZE, MIN_SIZE, default_size
from torchwfa.spectral.recovery import recover, sampled_blocks
from torchwfa.spectral.sketch import sketched_spectrum
from torchwfa.spectral.windows import LARGEST_GUESS, Spectrum

METHODS = ("auto", "svd", "sketch")

# Up to here the exact matrix takes a small part of a second, and is a little more accurate.
_MOST_EXACT_STEPS, _MOST_EXACT_SYMBOLS = 300_000, 2000
_BRIEF_STEPS, _BRIEF_RANK, _BRIEF_SKETCH = 100_000, 30, 384
# Probabilities sum to 1, so ρ(M) ≤ 1 but for rounding.
_LARGEST_RADIUS = 1 + 1e-4


def spectral_init(
    data: Trajectories, num_states: int | None = None, method: str = "svd", *, seed: int = 0
) -> WFA:
    """The signed automaton for g(h) = E[reward | h] · P(h) under the uniform policy.

    Symbols are action · len(data.observations) + observation; several sensors' readings are the digits of
    that observation.

    Args:
        num_states: by default, one for each singular value that stands above the sampling noise. States
            that the data cannot support, so that the automaton's value would diverge, are left idle.
        method: "svd" for Algorithm 1, "sketch" for Algorithm 2, or "auto" for whichever suits the data.
    """
    check_choice("method", method, METHODS)
    check_states(num_states)
    rng = np.random.default_rng(check_count("seed", seed, least=0))
    alphabet, strings = joined(*encode(data))
    spectrum = spectrum_of(alphabet, strings, method, num_states, rng)
    return as_layer(signed_start(spectrum, alphabet, num_states, num_states))


def check_states(num_states: int | None) -> None:
    if num_states is not None:
        check_count("the number of states", num_states, most=MAX_LEARNED_STATES)


def check_sketch_size(size: int | None) -> None:
    if size is not None:
        check_count("the sketch's size", size, least=MIN_SIZE, most=MAX_SIZE)


def spectrum_of(
    alphabet: Alphabet,
    strings: Strings,
    method: str,
    num_states: int | None,
    rng: np.random.Generator,
    sketch_size: int | None = None,
    shard: Shard = WHOLE,
) -> Spectrum:
    """Only a sketch can be added up from shards. The exact matrix is that of `strings` alone."""
    rank, alone = max(num_states or 0, LARGEST_GUESS), shard.ranks.size == 1 and not shard.stored_steps
    if method == "svd" or (method == "auto" and alone and _suits_exact(alphabet, strings)):
        return hankel.exact_spectrum(alphabet, strings, rank, rng)
    return sketched_spectrum(alphabet, strings, rank, rng, sketch_size, shard)


def brief_spectrum(alphabet: Alphabet, strings: Strings) -> tuple[Spectrum, int]:
    """One to look at, from as many steps as are quick; and their number."""
    head, rng = strings.head(_BRIEF_STEPS), np.random.default_rng(0)
    if _suits_exact(alphabet, strings):
        return hankel.exact_spectrum(alphabet, head, _BRIEF_RANK, rng), head.num_steps
    size = min(default_size(alphabet, head.num_steps), _BRIEF_SKETCH)
    return sketched_spectrum(alphabet, head, _BRIEF_RANK, rng, size), head.num_steps


def _suits_exact(alphabet: Alphabet, strings: Strings) -> bool:
    small = strings.num_steps <= _MOST_EXACT_STEPS and alphabet.num_events <= _MOST_EXACT_SYMBOLS
    return small and len(alphabet.factor_sizes) == 1


def signed_start(
    spectrum: Spectrum, alphabet: Alphabet, num_states: int | None, rank: int | None = None
) -> SignedWFA:
    """An automaton on the leading singular vectors: `rank` of them, or as many as keep it stable."""
    k = num_states or spectrum.rank
    svd = spectrum.svd.truncated(rank or min(k, spectrum.rank))
    blocks = recover(partial(sampled_blocks, alphabet, spectrum), svd)
    starts, shifts, final = map(torch.from_numpy, blocks)
    # A step too near the end of every string to be counted still needs a matrix for training to fill.
    occurs = shifts.flatten(3).any(dim=3)
    size, listed = alphabet.num_readings, alphabet.events
    occurs[listed.action, listed.columns(size)[:, 0], listed.level] = True
    action, column, level = occurs.nonzero(as_tuple=True)
    read = column[:, None] < size
    events, operators = Events(action, level, column[:, None] * read, ~read, column == size), shifts[occurs]
    # The solution at a lower rank is a corner of this one.
    for r in range(len(final), 0, -1):
        wfa = SignedWFA(alphabet.num_readings, k, alphabet.reward_levels)
        wfa.load_weights(starts[:, :r], events, operators[:, :r, :r], final[:r, 0])
        wfa.reward_offsets[:r] = final[:r, 1:]
        if torch.linalg.eigvals(wfa.M.detach()).abs().max() <= _LARGEST_RADIUS:
            break
    return wfa


def as_layer(signed: SignedWFA) -> WFA:
    return WFA.from_tensors(signed.beta, signed.B, signed.tau)
