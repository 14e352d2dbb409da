"""Bring each episode's rows together, from more rows than memory can hold, in any order."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from torchwfa.data.shelf import Shelf
from torchwfa.data.stream import Key
from torchwfa.formats.table import Table, joined
from torchwfa.ranks import ALONE, Ranks

PART_ROWS, MOST_BUCKETS = 200_000, 64


class Bucket(NamedTuple):
    """All the rows of some episodes, in their first order."""

    key: Key
    rows: int
    frames: Iterable[pd.DataFrame]

    def pieces(self) -> Iterator[pd.DataFrame]:
        """There is only one, unless an episode is too long for that."""
        return _batched(self.frames, PART_ROWS if self.rows > 2 * PART_ROWS else self.rows)


def dealt(whole: Bucket, episode: str | None, ranks: Ranks = ALONE) -> list[Bucket]:
    """This rank's buckets, on disk. episode: the column of labels, without which no row can be moved."""
    count = 1 if episode is None else min(MOST_BUCKETS, -(-whole.rows // PART_ROWS))
    shelf, sizes = Shelf(), np.zeros(count, np.int64)
    kept: dict[int, list[Callable[[], pd.DataFrame]]] = {n: [] for n in ranks.own(range(count))}
    for frame in _batched(whole.frames, PART_ROWS):
        lots = np.zeros(len(frame), int) if episode is None else _lots(frame, episode, len(whole.key), count)
        for n, rows in frame.groupby(lots):
            if n in kept:
                kept[n].append(shelf.put(rows))
                sizes[n] += len(rows)
    return [Bucket((*whole.key, n), int(sizes[n]), (get() for get in own)) for n, own in kept.items() if own]


def small(buckets: Iterable[Bucket], episode: str | None, out_of: int) -> Iterator[Bucket]:
    """Deal large buckets again, for as long as that makes them smaller."""
    for bucket in buckets:
        if 2 * PART_ROWS < bucket.rows < out_of:
            yield from small(dealt(bucket, episode), episode, bucket.rows)
        else:
            yield bucket


def _lots(frame: pd.DataFrame, episode: str, depth: int, count: int) -> NDArray:
    """[rows]: by the label's text, since one file may hold 7 where another holds 7.0 or "7"."""
    codes, labels = Table("", frame[[episode]].assign(_kept=0)).labels(episode)
    hashes = pd.util.hash_array(np.array(labels, dtype=object), hash_key=f"{depth:016}")
    return np.asarray(hashes % count)[codes]


def _batched(frames: Iterable[pd.DataFrame], rows: int) -> Iterator[pd.DataFrame]:
    waiting, size = [], 0
    for frame in frames:
        waiting.append(frame)
        if (size := size + len(frame)) >= rows:
            batch, waiting, size = joined(waiting), [], 0
            yield batch
    if size:
        yield joined(waiting)
