"""What ties a Lightning Trainer to a run: its ranks, its checkpoints and its signals."""

import signal
import threading
from typing import Any

import pytorch_lightning as pl
from lightning_fabric.plugins import TorchCheckpointIO
from lightning_fabric.plugins.environments import LightningEnvironment

from torchwfa.learning.progress import Progress, Stored
from torchwfa.ranks import Ranks

LAST_EPOCH = "epoch"


class KnownRanks(LightningEnvironment):
    """They have started and met already, so Lightning launches none, and ignores any cluster around it."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return self._ranks.size

    def global_rank(self) -> int:
        return self._ranks.rank

    def local_rank(self) -> int:
        return self._ranks.rank % self._ranks.per_node

    def node_rank(self) -> int:
        return self._ranks.rank // self._ranks.per_node

    def teardown(self) -> None:
        """The base class would delete WORLD_SIZE from the caller's environment."""


class EpochFile(TorchCheckpointIO):
    """Keeps the checkpoint named LAST_EPOCH with the run's stages. Others are the user's, and Lightning's."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress
        self.stored: Stored | None = progress.load(LAST_EPOCH)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if path == LAST_EPOCH:
            self._progress.save(LAST_EPOCH, checkpoint)
        else:
            super().save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(self, path: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        if path == LAST_EPOCH and self.stored:
            return self.stored
        return super().load_checkpoint(path, *arguments, **options)


class EveryEpoch(pl.Callback):
    """Saves as an epoch starts: at the end of the one before, the scheduler has yet to hear how it went."""

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.fit_loop.restarting:
            trainer.fit_loop.restarting = False  # or Lightning takes the last epoch's batches for this one's
        elif trainer.current_epoch:
            trainer.save_checkpoint(LAST_EPOCH)


class CallersSigterm(pl.Callback):
    """SIGTERM does what it does in any other stage. Lightning would exit, where submitit waits to requeue."""

    def __init__(self) -> None:
        self._handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler)

    on_validation_start = on_train_start
