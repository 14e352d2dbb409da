"""Lightning trains the value automaton, by gradient descent on λ-returns."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from torchwfa import functional
from torchwfa.bars import advance, bar
from torchwfa.data.features import Moments
from torchwfa.deadline import seconds_left
from torchwfa.learning.finetune import as_a_library
from torchwfa.learning.plugins import CallersSigterm, KnownRanks
from torchwfa.learning.values.automaton import SMALLEST, ValueAutomaton
from torchwfa.learning.values.returns import lambda_returns
from torchwfa.policies.critics import AutomatonCritic, unlikely
from torchwfa.ranks import ALONE

_BATCH, _WINDOW, _EPOCHS, _FEWEST_UPDATES = 32, 64, 12, 200
_LEARNING_RATE, _WARM_UP, _TARGET_RATE, _LARGEST_GRADIENT = 3e-3, 20, 0.02, 1.0
_UPDATES_FOR_A_PENALTY = 16


class Regime(NamedTuple):
    """How far the data's own actions are trusted."""

    trace: float
    """λ"""
    cuts: bool
    """Whether a trace ends at an action that is not greedy, as in Watkins's Q(λ)."""
    corrects: bool
    """Whether a trace gives back what such an action cost, as in Q*(λ). With neither, it is Peng's."""
    support: float
    """As in `AutomatonCritic`."""
    most_updates: int


FROM_A_LOG = Regime(trace=0.9, cuts=True, corrects=False, support=0.1, most_updates=3000)
# Peng's traces are safe on another policy's data (Kozuno et al., 2021). Corrected ones are less noisy,
# but converge only where the behaviour policy stays near the greedy one.
AS_A_RIVAL = Regime(trace=0.8, cuts=False, corrects=False, support=0.0, most_updates=1000)
AS_THE_LEADER = AS_A_RIVAL._replace(corrects=True)


class Diverged(Exception):
    """The weights or the values are no longer finite."""


def trained(
    start: ValueAutomaton, moments: Moments, gamma: float, regime: Regime, seed: int
) -> AutomatonCritic:
    """The running mean of the weights. `start` is changed."""
    steps = np.count_nonzero(moments.action >= 0)
    updates = int(np.clip(_EPOCHS * steps / (_BATCH * _WINDOW), _FEWEST_UPDATES, regime.most_updates))
    module = QLearner(start, moments, gamma, regime, updates)
    windows = np.random.default_rng(seed).integers(module.num_windows, size=(updates, _BATCH))
    with as_a_library(), torch.enable_grad(), bar("Learning from returns", updates, "updates"):
        pl.Trainer(
            accelerator="cpu", devices=1, plugins=[KnownRanks(ALONE)], max_epochs=1, logger=False,
            callbacks=[CallersSigterm()], enable_checkpointing=False, enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, iter(windows))  # fmt: skip
    return module.target.to_critic(regime.support)


class QLearner(pl.LightningModule):
    """Double Q(λ) on windows of the log, each from its last known state (Kapturowski et al., 2019)."""

    def __init__(
        self, automaton: ValueAutomaton, moments: Moments, gamma: float, regime: Regime, updates: int
    ) -> None:
        super().__init__()
        self.automaton, self.target = automaton, copy.deepcopy(automaton).requires_grad_(False)
        self._moments, self._gamma, self._regime, self._updates = moments, gamma, regime, updates
        self.num_windows = math.ceil((len(moments.first) - 1) / _WINDOW)
        ends = [part.states[_WINDOW - 1 :: _WINDOW].clone() for part in automaton.in_parts(moments)]
        spare = automaton.cell.start().detach()[None]
        self._starts = torch.cat([spare, *ends, spare])

    def configure_optimizers(self) -> Any:
        # Adam moves each entry alike. A larger A moves further for that, and is applied for more steps.
        A, share = self.automaton.cell.A, SMALLEST / self.automaton.cell.k
        others = [weight for weight in self.automaton.parameters() if weight is not A]
        groups: Any = [{"params": others}, {"params": [A], "lr": _LEARNING_RATE * share**2}]
        optimizer = torch.optim.Adam(groups, _LEARNING_RATE * math.sqrt(share), betas=(0.9, 0.99), fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(1, (step + 1) / _WARM_UP, 3 * (1 - step / self._updates))
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, windows: NDArray, update: int) -> Tensor:
        # Past the log's end its last moment repeats, which has no action.
        rows = (windows[:, None] * _WINDOW + np.arange(_WINDOW + 1)).clip(max=len(self._moments.first) - 1)
        batch, automaton = self._moments.take(rows), self.automaton
        x = automaton.features.dense(torch.from_numpy(batch.flags), torch.from_numpy(batch.scores))
        inputs = x, self._starts[windows], torch.from_numpy(batch.first)
        try:
            own, slow = automaton(*inputs), self.target(*inputs)
        except ValueError as error:
            raise Diverged from error
        self._starts[windows + 1] = own.states[:, _WINDOW - 1].detach()
        logits = np.where(batch.allowed, slow.habits.numpy(), -np.inf)
        barred = ~batch.allowed | unlikely(logits, self._regime.support)
        greedy = np.where(barred, -np.inf, own.values.detach().numpy()).argmax(axis=2)
        centre, scale = automaton.centre.item(), automaton.scale.item()
        # With the best action for its baseline, Q*(λ) is plain Q(λ).
        pair = np.dstack([greedy, batch.action if self._regime.corrects else greedy])
        ahead = np.take_along_axis(slow.values.numpy(), pair, 2).astype(float)
        best, baseline = centre + scale * np.moveaxis(ahead, 2, 0)
        follows = batch.action == greedy if self._regime.cuts else batch.action >= 0
        returns = lambda_returns(
            batch.reward, self._gamma * batch.goes_on, best, baseline, self._regime.trace * follows
        )

        action = torch.from_numpy(batch.action[:, :-1]).long()
        taken = own.values[:, :-1].gather(2, action.clamp(min=0)[..., None])[..., 0]
        loss = (
            ((taken - torch.from_numpy((returns - centre) / scale).float()) * (action >= 0)).square().mean()
        )
        if self._regime.support:
            habits = own.habits[:, :-1].flatten(0, 1)
            loss = loss + cross_entropy(habits, action.flatten(), ignore_index=-1, reduction="sum") / len(
                habits
            )
        if not loss.isfinite():
            raise Diverged
        if update % _UPDATES_FOR_A_PENALTY == 0:
            loss = loss + functional.penalty(automaton.mean_step(x)[None], self._gamma)
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        torch.nn.utils.clip_grad_norm_(self.automaton.parameters(), _LARGEST_GRADIENT, foreach=True)

    @torch.no_grad()
    def on_train_batch_end(self, *_: Any) -> None:
        torch._foreach_lerp_(list(self.target.parameters()), list(self.automaton.parameters()), _TARGET_RATE)
        advance(1, "updates")
        self.trainer.should_stop = not seconds_left()
