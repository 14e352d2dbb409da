"""A stochastic start: cluster the pasts by the futures that they predict, and count."""

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.kernels.clusters import directions, k_means
from torchwfa.models.counts import Counts, tally
from torchwfa.spectral.tape import GAP
from torchwfa.spectral.windows import Spectrum, View

# Enough for a start; fitting then reads the rest.
_COUNTED_POSITIONS, _CLUSTERED_POSITIONS = 150_000, 10_000


def cluster_counts(spectrum: Spectrum, k: int, rng: np.random.Generator) -> Counts:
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
    return Counts(*(torch.stack(counts).sum(dim=0) for counts in zip(*parts, strict=True)))


def _counts(view: View, state: NDArray, k: int) -> Counts:
    """state: [positions], the cluster of each of the first positions."""
    alphabet, symbols = view.alphabet, view.tape.symbols[: len(state)]
    (num_actions, num_levels), size = alphabet.reward_levels.shape, alphabet.num_readings
    steps = np.flatnonzero((symbols != GAP) & (symbols < alphabet.num_events))
    events = alphabet.events.take(torch.from_numpy(symbols[steps]))
    action, before, after = events.action.numpy(), state[steps - 1], state[steps]
    openings = np.flatnonzero(symbols >= alphabet.num_events)
    first, opened = view.tape.marks[symbols[openings] - alphabet.num_events], state[openings]
    context, shower = np.append(action, np.full(len(opened), num_actions)), np.append(after, opened)
    columns, shape = np.vstack([events.columns(size), first]), (num_actions + 1, k)
    return Counts(
        torch.stack(
            [tally((opened[first[:, 0] != size],), (k,)), tally((before,), (k,)) / max(len(before), 1)]
        ),
        tally((action, before, events.level.numpy(), after), (num_actions, k, num_levels, k)).flatten(2),
        tally((action, after, events.ends.long().numpy()), (*shape, 2)),
        torch.stack([tally((context, shower, seen), (*shape, size + 2))[..., :size] for seen in columns.T]),
    )
