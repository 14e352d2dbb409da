"""Whether a log holds steps that an agent has learned from: a bottom-k sketch of shingles (Broder, 1997)."""

import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.series import ages
from torchwfa.data.trajectories import Trajectories

_KEPT, _DOUBLINGS = 64, 6


def fingerprint(data: Trajectories) -> list[int]:
    return list(np.unique(_hashes(data))[:_KEPT].tolist())


def shares_episodes(known: Sequence[int] | None, data: Trajectories) -> bool:
    """known: a fingerprint. None is that of an unknown log, which may be this one."""
    return known is None or bool(np.isin(_hashes(data), known).any())


def _hashes(data: Trajectories) -> NDArray:
    """Of each run of 64 steps, and of each shorter episode.

    They go by actions' names and by rewards, so that neither the bins nor the order of episodes count.
    """
    codes = np.array([zlib.crc32(name.encode()) for name in data.actions], dtype=np.uint64)[data.action]
    hashes, age = codes << np.uint64(32) | data.reward.astype(np.float32).view(np.uint32), ages(data.lengths)
    for shift in 2 ** np.arange(_DOUBLINGS):
        hashes = _mixed(hashes) + np.roll(hashes, shift) * (age >= shift)
    whole = age >= 2**_DOUBLINGS - 1
    whole[data.lengths.cumsum() - 1] = True
    return _mixed(hashes[whole]).view(np.int64)


def _mixed(values: NDArray) -> NDArray:
    """A multiplication by 2⁶⁴ over the golden ratio, between two shifts that bring the high bits down."""
    values = (values ^ values >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(values ^ values >> np.uint64(29))
