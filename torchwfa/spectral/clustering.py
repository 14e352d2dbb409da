"""A stochastic start: cluster the pasts by the futures that they predict, and count."""

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.automata.tables import Tables
from torchwfa.kernels.clusters import directions, k_means
from torchwfa.spectral.tape import GAP
from torchwfa.spectral.windows import Spectrum, View

# Enough for a start; fitting then reads the rest.
_COUNTED_POSITIONS, _CLUSTERED_POSITIONS = 150_000, 10_000


def cluster_counts(spectrum: Spectrum, k: int, rng: np.random.Generator) -> Tables:
    """Counts of the transitions between k clusters of positions. A cluster may be empty."""
    U, D, _ = spectrum.svd.truncated(spectrum.rank + 2)
    embedding, centres, parts, left = U * D, None, [], _COUNTED_POSITIONS
    for view in spectrum.views():
        positions = np.arange(min(left, len(view.tape.symbols)))
        if centres is None:
            sample = rng.choice(np.flatnonzero(view.tape.symbols[positions] != GAP), _CLUSTERED_POSITIONS)
            centres = k_means(directions(view.pasts.times(embedding, sample)), k, rng)
        parts.append(_counts(view, view.pasts.times(embedding @ centres.T, positions).argmax(axis=1), k))
        if (left := left - len(positions)) == 0:
            break
    return Tables(*(torch.stack(counts).sum(dim=0) for counts in zip(*parts, strict=True)))


def _counts(view: View, state: NDArray, k: int) -> Tables:
    """state: [positions], the cluster of each of the first positions."""
    alphabet, symbols = view.alphabet, view.tape.symbols[: len(state)]
    (num_actions, num_levels), values = alphabet.reward_levels.shape, alphabet.boundary + 2
    steps = np.flatnonzero((symbols != GAP) & (symbols < alphabet.num_events))
    action, observation, level = (field.numpy()[symbols[steps]] for field in alphabet.events)
    before, after = state[steps - 1], state[steps]
    openings = np.flatnonzero(symbols >= alphabet.num_events)
    first, opened = view.tape.marks[symbols[openings] - alphabet.num_events], state[openings]
    begun = opened[first[:, 0] != alphabet.boundary]
    return Tables(
        start=torch.stack([_count((begun,), (k,)), _count((before,), (k,)) / max(len(before), 1)]),
        first=torch.stack([_count((opened, seen), (k, values))[:, :-2] for seen in first.T]),
        transition=_count((action, before, level, after), (num_actions, k, num_levels, k)).flatten(2),
        emission=torch.stack(
            [_count((action, after, seen), (num_actions, k, values))[..., :-1] for seen in observation.T]
        ),
    )


def _count(indices: tuple[NDArray, ...], shape: tuple[int, ...]) -> torch.Tensor:
    counts = np.bincount(np.ravel_multi_index(indices, shape), minlength=int(np.prod(shape)))
    return torch.from_numpy(counts.reshape(shape)).to(torch.get_default_dtype())
