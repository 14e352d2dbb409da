"""Whether a log holds episodes that an agent has learned from: a bottom-k sketch of their beginnings."""

import hashlib
import heapq
from collections.abc import Iterator, Sequence

import numpy as np

from torchwfa.data.series import firsts
from torchwfa.data.trajectories import Trajectories

_KEPT, _STEPS = 64, 32


def fingerprint(data: Trajectories) -> list[int]:
    return heapq.nsmallest(_KEPT, set(_hashes(data)))


def shares_episodes(known: Sequence[int] | None, data: Trajectories) -> bool:
    """known: a fingerprint. None is that of an unknown log, which may be this one."""
    return known is None or not set(known).isdisjoint(_hashes(data))


def _hashes(data: Trajectories) -> Iterator[int]:
    """Of actions by name and of rewards, so that neither the bins nor the order of episodes count."""
    codes = np.array([_hash(name.encode()) for name in data.actions])[data.action]
    steps = np.column_stack([codes, data.reward.astype(np.float32).view(np.int32)])
    for first, length in zip(
        firsts(data.lengths).tolist(), data.lengths.clip(max=_STEPS).tolist(), strict=True
    ):
        yield _hash(steps[first : first + length].tobytes())


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())
