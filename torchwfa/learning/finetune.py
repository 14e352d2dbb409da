"""Run Lightning quietly, until the held-out loss stops falling."""

import copy
import logging
import math
import signal
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from numpy.typing import NDArray
from pytorch_lightning.callbacks import Checkpoint, ModelSummary, ProgressBar
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import Tensor, nn

from torchwfa.bars import advance, bar
from torchwfa.data.stream import Data
from torchwfa.learning.datamodule import TrajectoryDataModule
from torchwfa.learning.module import FineTuner
from torchwfa.learning.plugins import LAST_EPOCH, CallersSigterm, EpochFile, EveryEpoch, KnownRanks
from torchwfa.learning.progress import Progress, Stored
from torchwfa.learning.settings import Settings
from torchwfa.learning.smoothing import rarely_taken
from torchwfa.learning.views import View
from torchwfa.models.process import ProcessWFA
from torchwfa.models.stochastic import StochasticWFA

log = logging.getLogger(__name__)

_PATIENCE = 4
# In nats, over all the held-out steps. An epoch can gain less by luck, with only noisier weights.
_LEAST_GAIN = 2.0


def descended(
    wfa: ProcessWFA, visits: NDArray | None, data: Data, view: View, settings: Settings, progress: Progress
) -> tuple[View, list[float], int]:
    """Fine-tune the automaton in place. Gives the view with its codebook tuned, and what `finetune` gives."""
    datamodule = TrajectoryDataModule(data, seed=settings.seed)
    datamodule._shard = datamodule._shard._replace(ranks=progress.ranks)
    datamodule._read_through(view)
    module = FineTuner._holding(wfa, visits, datamodule, settings)

    @torch.enable_grad()
    def tuned() -> Stored:
        losses, kept = finetune(module, datamodule, settings, progress)
        return {"losses": losses, "kept": kept, "weights": module.cpu().state_dict()}

    stored = progress.stage("finetune", tuned)
    module.load_state_dict(stored["weights"])
    wfa.load_state_dict(module.wfa.state_dict())
    return module._tuned_view(), stored["losses"], stored["kept"]


def finetune(
    module: FineTuner, datamodule: TrajectoryDataModule, settings: Settings, progress: Progress | None = None
) -> tuple[list[float], int]:
    """Leave the module with the weights that did best on held-out episodes, its first ones included.

    Gives the held-out loss before training, and after each epoch; and the index of the one that is kept.
    """
    progress, best = progress or Progress(), _KeepBest(_LEAST_GAIN / datamodule._split.held_out.num_steps)
    own_bar = any(isinstance(each, ProgressBar) for each in settings.callbacks)
    watched = bar("Fine-tuning", 0 if own_bar else settings.epochs + 1, "epochs", at_most=True)
    with as_a_library(), _frozen(_fitted_by_em(module, settings)), watched:
        trainer = _trainer(settings, progress, best, file := EpochFile(progress))
        if file.stored:
            log.info("Resuming at epoch %d of fine-tuning", file.stored["epoch"])
        else:
            trainer.validate(module, datamodule=datamodule, verbose=False)
        trainer.fit(module, datamodule=datamodule, ckpt_path=LAST_EPOCH if file.stored else None)
    return best.losses, best.epoch


def _trainer(settings: Settings, progress: Progress, best: pl.Callback, file: EpochFile) -> pl.Trainer:
    ranks, theirs = progress.ranks, list(settings.callbacks)
    saves = progress.folder is not None or ranks.size > 1

    def wants(kind: type) -> bool:
        return any(isinstance(callback, kind) for callback in theirs)

    return pl.Trainer(
        accelerator=settings.accelerator,
        strategy="ddp" if ranks.size > 1 else "auto",
        devices=ranks.per_node,
        num_nodes=ranks.size // ranks.per_node,
        plugins=[KnownRanks(ranks), file],
        max_epochs=settings.epochs,
        callbacks=[CallersSigterm(), best, *[EveryEpoch()] * saves, *theirs],
        logger=list(settings.loggers) or False,
        log_every_n_steps=5,
        default_root_dir=progress.folder,
        enable_checkpointing=wants(Checkpoint),
        enable_progress_bar=wants(ProgressBar),
        enable_model_summary=wants(ModelSummary),
        num_sanity_val_steps=0,
    )


class _KeepBest(pl.Callback):
    """Early stopping that also puts the best weights back."""

    def __init__(self, least_gain: float) -> None:
        self._least_gain, self.epoch = least_gain, 0
        self._weights: dict[str, Any] = {}
        self.losses: list[float] = []

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        loss = float(trainer.callback_metrics["val_loss"])
        if not self.losses or loss < min(self.losses[self.epoch], self.losses[0] - self._least_gain):
            self.epoch, self._weights = len(self.losses), copy.deepcopy(pl_module.state_dict())
        advance(1, "epochs")
        self.losses.append(loss if math.isfinite(loss) else math.inf)
        if len(self.losses) - 1 - self.epoch >= _PATIENCE:
            trainer.should_stop = True

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        pl_module.load_state_dict(self._weights)
        first, best = self.losses[0], self.losses[self.epoch]
        log.info(
            "Fine-tuned for %d batches: held-out loss from %.4f to %.4f", trainer.global_step, first, best
        )

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "weights": self._weights, "losses": self.losses}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.epoch, self._weights, self.losses = (state_dict[key] for key in ("epoch", "weights", "losses"))


def _fitted_by_em(module: FineTuner, settings: Settings) -> dict[nn.Parameter, list[int] | slice]:
    """A batch shows few beginnings, and few uses of a rare action: descent would just memorise them."""
    if not (settings.searches and isinstance(wfa := module.wfa, StochasticWFA)):
        return {}
    rare = [] if module._visits is None else rarely_taken(module._visits).nonzero()[0].tolist()
    return {wfa.start: slice(None), wfa.first: slice(None), wfa.transition: rare}


@contextmanager
def _frozen(rows: dict[nn.Parameter, list[int] | slice]) -> Iterator[None]:
    def held(own: list[int] | slice, gradient: Tensor) -> Tensor:
        (gradient := gradient.clone())[own] = 0
        return gradient

    with ExitStack() as hooks:
        for weights, own in rows.items():
            hooks.enter_context(weights.register_hook(partial(held, own)))
        yield


@contextmanager
def as_a_library() -> Iterator[None]:
    """Hide Lightning's advice on a Trainer that the caller did not write, and undo its exits."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning")
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        except SIGTERMException:  # it came before `CallersSigterm` could act; Lightning's status would be 0
            raise SystemExit(128 + signal.SIGTERM) from None
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
