"""Trajectories as batches for Lightning."""

from functools import partial

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, RandomSampler

from torchwfa.checks import check_count
from torchwfa.data.encoding import split_of
from torchwfa.data.strings import Alphabet, Strings
from torchwfa.data.trajectories import Trajectories
from torchwfa.training.likelihood import batch_steps

_BATCHES_PER_EPOCH = 20
_HELD_OUT_BATCH_STEPS = 20_000

Batch = tuple[Alphabet, Strings]


class TrajectoryDataModule(pl.LightningDataModule):
    """Holds out a tenth of the episodes, and draws batches from the rest.

    An epoch is 20 batches of a few thousand steps, whatever the size of the log.
    """

    def __init__(self, data: Trajectories, *, seed: int = 0) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(check_count("seed", seed, least=0, most=2**63 - 1))
        self._split = split_of(data, self._generator)
        self._names = data._names

    def train_dataloader(self) -> DataLoader:
        train = self._split.train
        size, rows = train.rows_for(batch_steps(train)), range(len(train.lengths))
        sampler = RandomSampler(rows, num_samples=size * _BATCHES_PER_EPOCH, generator=self._generator)
        return self._loader(train, size, sampler)

    def val_dataloader(self) -> DataLoader:
        held_out = self._split.held_out
        return self._loader(held_out, held_out.rows_for(_HELD_OUT_BATCH_STEPS), None)

    def _loader(self, strings: Strings, size: int, sampler: RandomSampler | None) -> DataLoader:
        rows, collate = range(len(strings.lengths)), partial(_collate, self._split.alphabet, strings)
        return DataLoader(rows, size, sampler=sampler, collate_fn=collate, generator=self._generator)  # type: ignore[arg-type]


def _collate(alphabet: Alphabet, strings: Strings, rows: list[int]) -> Batch:
    return alphabet, strings.take(torch.tensor(rows))
