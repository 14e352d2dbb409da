"""The processes that share one run. With only one, nothing here touches `torch.distributed`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

T = TypeVar("T")
R = TypeVar("R")


class SharedError(ValueError):
    """Bad input that one rank met, and that every rank raises."""


class Ranks(NamedTuple):
    """Every rank must call the same of `gathered`, `shared`, `led` and `summed`, in the same order."""

    rank: int = 0
    size: int = 1
    per_node: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def own(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def gathered(self, make: Callable[[], T]) -> list[T]:
        """What each rank makes."""
        if self.size == 1:
            return [make()]
        outcomes: list[Any] = [None] * self.size
        distributed.all_gather_object(outcomes, _outcome(make))
        return list(map(_result, outcomes))

    def shared(self, make: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        """What `make` gives for each item, where every rank gives it only its own."""
        parts = self.gathered(lambda: make(self.own(items)))
        return [parts[n % self.size][n // self.size] for n in range(len(items))]

    def led(self, make: Callable[[], T]) -> T:
        """What the first rank makes. Machines round differently, so one must decide for all."""
        if self.size == 1:
            return make()
        outcomes = [_outcome(make) if self.leads else None]
        distributed.broadcast_object_list(outcomes)
        return _result(outcomes[0])

    def summed(self, arrays: Sequence[NDArray]) -> Sequence[NDArray]:
        if self.size == 1:
            return arrays
        totals = [np.array(array, dtype=np.float64, order="C") for array in arrays]
        for total in totals:
            distributed.all_reduce(torch.from_numpy(total))
        return totals


ALONE = Ranks()


def _outcome(make: Callable[[], T]) -> T | SharedError:
    try:
        return make()
    except (ValueError, OSError) as error:
        return SharedError(str(error))


def _result(outcome: Any) -> Any:
    if isinstance(outcome, SharedError):
        raise outcome
    return outcome
