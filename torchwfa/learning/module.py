"""Fine-tuning as a LightningModule."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pytorch_lightning as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa import storage
from torchwfa.automata.value import ValueHead
from torchwfa.checks import check_discount
from torchwfa.data.encoding import joined
from torchwfa.data.names import Names
from torchwfa.data.stream import sample_of
from torchwfa.data.strings import Part, missing_rates
from torchwfa.learning.datamodule import TrajectoryDataModule
from torchwfa.learning.losses import losses
from torchwfa.learning.progress import Progress
from torchwfa.learning.settings import DENSE_MODELS, Settings
from torchwfa.learning.start import blank_wfa, seen_by, starting_wfa, with_model_chosen
from torchwfa.learning.views import AS_LOGGED, View, view_of
from torchwfa.models.codebook_layer import CodebookLayer
from torchwfa.models.process import ProcessWFA
from torchwfa.models.stochastic import StochasticWFA
from torchwfa.models.stored import with_opening
from torchwfa.planning.solve import make_agent
from torchwfa.policies.agent import Agent
from torchwfa.spectral.offsets import fit_reward_offsets

# A stochastic weight is a logit; a signed one is on the scale of a probability.
_LEARNING_RATE, _SIGNED_LEARNING_RATE, _LEARNING_RATE_AFTER_SEARCH = 0.1, 0.001, 0.02
_LARGEST_GRADIENT = 1.0


class FineTuner(pl.LightningModule):
    """Descends on the likelihood, on returns through the ValueHead, and on the spectral-radius penalty.

    Make one with `from_data` or `load_from_checkpoint`; the constructor only makes room for the weights.
    It logs `train_loss`, and `val_loss` with its parts `val_likelihood`, `val_returns` and `val_penalty`.

    Attributes:
        wfa: the automaton in training.
        head: its ValueHead.
        codebook: the layer that reads the gauges, if they are not binned.
    """

    def __init__(
        self,
        *,
        model: str,
        num_states: int,
        names: dict[str, Any],
        reward_levels: Sequence[Sequence[float]],
        episodes: int,
        missed: Sequence[Sequence[float]],
        gamma: float,
        learning_rate: float,
        returns_weight: float,
        visits: Sequence[Sequence[float]] | None = None,
        view: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self._names, self._episodes, self._missed = Names.checked(**names), episodes, missed
        self._learning_rate, self._returns_weight = learning_rate, returns_weight
        self._visits = None if visits is None else np.array(visits)
        self.head = ValueHead(gamma)
        levels = torch.tensor(reward_levels, dtype=torch.float64)
        self._model, self.wfa = model, blank_wfa(model, self._names, num_states, levels)
        self._view = View.from_stored(view or {})
        self.codebook = None if self._view.coding is None else CodebookLayer(self._view.coding.codebook)

    @classmethod
    def from_data(
        cls,
        datamodule: TrajectoryDataModule,
        gamma: float = Settings.gamma,
        seed: int = Settings.seed,
        *,
        num_states: int | None = Settings.num_states,
        model: str = Settings.model,
        init: str = Settings.init,
        sketch_size: int | None = Settings.sketch_size,
        search: bool = Settings.search,
        learning_rate: float | None = Settings.learning_rate,
        returns_weight: float = Settings.returns_weight,
    ) -> FineTuner:
        """Begin where the fine-tuning in `fit` begins. The arguments mean what they do there."""
        settings = Settings(
            gamma=check_discount(gamma), seed=seed, num_states=num_states, model=model, init=init,
            sketch_size=sketch_size, search=search, learning_rate=learning_rate,
            returns_weight=returns_weight,
        )  # fmt: skip
        datamodule._read_through(view := view_of(sample_of(datamodule._data), settings))
        settings = with_model_chosen(datamodule._split, view.settings(settings))
        start = starting_wfa(datamodule._split, datamodule._shard, settings, Progress())
        return cls._holding(start.wfa, start.visits, datamodule, settings)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *arguments: Any, **options: Any) -> FineTuner:
        """As in Lightning, but no source can run code unless `weights_only` is False.

        A file that is cut short, foreign or newer raises ValueError, saying which.
        """
        options |= zip(("map_location", "hparams_file", "strict", "weights_only"), arguments, strict=False)
        weights_only = options["weights_only"] = options.get("weights_only") is not False
        local = isinstance(checkpoint_path, str | os.PathLike) and Path(checkpoint_path).is_file()
        if local and weights_only:
            version = storage.read(checkpoint_path, "checkpoint").get("torchwfa_version")
            storage.check_version(str(checkpoint_path), "checkpoint", version)
        try:
            return super().load_from_checkpoint(checkpoint_path, **options)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{checkpoint_path} is damaged, or holds more than weights. If you trust it to run code, "
                "pass weights_only=False"
            ) from error

    @classmethod
    def _holding(
        cls, wfa: ProcessWFA, visits: NDArray | None, datamodule: TrajectoryDataModule, settings: Settings
    ) -> FineTuner:
        from_start = _SIGNED_LEARNING_RATE if settings.model == "signed" else _LEARNING_RATE
        default_rate = _LEARNING_RATE_AFTER_SEARCH if settings.searches else from_start
        alphabet, train, _ = seen_by(settings.model, datamodule._split)
        # Plain Python values, so that checkpoints load without running code.
        module = cls(
            model=str(settings.model),
            num_states=wfa.num_states,
            names=datamodule._names.to_stored(),
            reward_levels=wfa.reward_levels.tolist(),
            episodes=int((~train.midway).sum()),
            missed=missing_rates(alphabet, train).tolist(),
            gamma=float(settings.objective.patience),
            learning_rate=float(default_rate if settings.learning_rate is None else settings.learning_rate),
            returns_weight=float(settings.returns_weight),
            visits=None if visits is None else visits.tolist(),
            view=None if datamodule._view is AS_LOGGED else datamodule._view.to_stored(),
        )
        module._view = datamodule._view
        module.wfa.load_state_dict(wfa.state_dict())
        return module

    def to_agent(self, planner: str = "point_based", *, seconds: float | None = None, seed: int = 0) -> Agent:
        """Plan on the automaton as it stands."""
        missing = np.array(self._missed, float)
        if isinstance(self.wfa, StochasticWFA) and missing.shape[1] == self.wfa.num_actions:
            missing = with_opening(missing, self.wfa.first.detach().cpu().softmax(dim=2))
        process = self.wfa._deployed(self._names, self._episodes, missing)
        agent = make_agent(
            process, self.head.gamma, planner, seconds, seed, visits=self._visits, regularised=True
        )
        return self._tuned_view().agent(agent)

    def _tuned_view(self) -> View:
        if self.codebook is None or self._view.coding is None:
            return self._view
        with torch.no_grad():
            return replace(self._view, coding=replace(self._view.coding, codebook=self.codebook.codebook()))

    def to(self, *arguments: Any, **options: Any) -> Self:
        """`bf16-true` and `16-true` leave the weights in float32: halves would round Adam's steps away."""
        if options.get("dtype") in (torch.bfloat16, torch.float16):
            options["dtype"] = torch.float32
        return super().to(*arguments, **options)

    def setup(self, stage: str) -> None:
        data = self._datamodule()
        if fits := data._data._names.fits(self._view.coding.names if self._view.coding else self._names):
            data._read_through(self._view)
        if not fits or not data._split.alphabet.reward_levels.equal(self.wfa.reward_levels):
            raise ValueError("this data has other actions, observations or rewards than the automaton")

    def on_before_batch_transfer(self, batch: Part, dataloader_idx: int) -> Part:
        alphabet, strings = batch
        # The losses read the automaton's own levels, and MPS would refuse these in float64.
        return alphabet._replace(reward_levels=alphabet.reward_levels.float()), strings

    def training_step(self, batch: Part, _: int) -> Tensor:
        loss = self._losses(batch)["loss"]
        self.log("train_loss", loss, batch_size=len(batch[1].lengths))
        return loss

    def validation_step(self, batch: Part, _: int) -> None:
        named = {f"val_{name}": loss for name, loss in self._losses(batch).items()}
        self.log_dict(named, batch_size=batch[1].num_steps, sync_dist=True)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # A signed state near probability 0 can give one batch an enormous gradient.
        torch.nn.utils.clip_grad_norm_(self.parameters(), _LARGEST_GRADIENT)

    def configure_optimizers(self) -> Any:
        # Not fused: under mixed precision that would unscale the gradient only after it has been clipped.
        optimizer = torch.optim.Adam(self.parameters(), self._learning_rate, betas=(0.9, 0.99))
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.4, patience=0, threshold=0)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss", "strict": False},
        }

    def on_train_end(self) -> None:
        split, device = seen_by(self._model, self._datamodule()._split), self.device
        fit_reward_offsets(self.wfa.cpu(), split.alphabet, split.train)
        self.wfa.to(device)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["torchwfa_version"] = storage.FORMAT_VERSION

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        storage.check_version("this", "checkpoint", checkpoint.get("torchwfa_version"))

    def _losses(self, batch: Part) -> dict[str, Tensor]:
        alphabet, strings = joined(*batch) if self._model in DENSE_MODELS else batch
        parts = losses(self.wfa, self.head, alphabet, strings, self.codebook)
        total = parts.likelihood + self._returns_weight * parts.returns + parts.penalty
        return parts._asdict() | {"loss": total}

    def _datamodule(self) -> TrajectoryDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, TrajectoryDataModule):
            raise ValueError("give the Trainer a TrajectoryDataModule: trainer.fit(module, datamodule=...)")
        return data
