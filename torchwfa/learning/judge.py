"""The models of a log and of its halves, by which a policy is judged."""

import dataclasses
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.bars import advance
from torchwfa.data.encoding import Encoding
from torchwfa.data.names import Names
from torchwfa.data.selection import selected, subsampled
from torchwfa.data.stream import Data
from torchwfa.data.strings import Split, missing_rates
from torchwfa.data.trajectories import Trajectories
from torchwfa.evaluation.off_policy.adapter import InModel
from torchwfa.evaluation.off_policy.cross_fitting import Fold
from torchwfa.evaluation.off_policy.judgement import Ensemble, Judged
from torchwfa.evaluation.off_policy.logged import Logged
from torchwfa.learning.halves import Kind, refitted
from torchwfa.learning.settings import Settings
from torchwfa.learning.shielding import shielded
from torchwfa.learning.start import as_wfa, initial_wfa, searched_wfa, seen_by, with_model_chosen
from torchwfa.models.model import Model
from torchwfa.models.stochastic import StochasticWFA
from torchwfa.planning.solve import make_agent
from torchwfa.policies.policy import Policy
from torchwfa.ranks import ALONE, Ranks
from torchwfa.threads import side_by_side

_ALIKE: tuple[Kind, ...] = ("same",) * 3
# A fold's planning is cut short, unless the states times the horizon come to this.
_FULL_EFFORT, _LEAST_EFFORT = 2000, 0.1
_NEARLY_1 = 0.999
_MOST_CELLS, _MOST_SEARCHED = 2**23, 250_000
MODELS = 40
"""That one judgement fits, plans on or simulates, with its last sums counted as ten more."""


class _Half(NamedTuple):
    model: Model
    visits: NDArray
    """[k, actions]"""
    steps: NDArray
    """[steps]: whether each is in it."""


class Judge:
    """A model of a log, or of as much of one as memory allows."""

    @torch.no_grad()
    def __init__(
        self,
        sample: Trajectories,
        whole: Data | None,
        settings: Settings,
        wfa: StochasticWFA | None,
        *,
        whole_log: bool = False,
        ranks: Ranks = ALONE,
    ) -> None:
        """ranks: these share the halves and the folds. Each must make a judge, and call `prepare`."""
        self._ranks = ranks
        encoding = Encoding.fit(sample, getattr(whole, "_extremes", ()))
        self._rng = np.random.default_rng([settings.seed, 7])
        if wfa is None:
            wfa, settings = _searched(Logged(sample, encoding, settings.objective), settings)
        self._seeds = np.random.default_rng([settings.seed, 12])
        self._settings, self._warm = settings, wfa._model()
        sample = sample if whole_log else subsampled(sample, _MOST_CELLS // wfa.num_states, self._rng)
        self.log = Logged(sample, encoding, settings.objective)
        alphabet, strings = encoding.apply(self.log.data)
        self._alphabet, self._strings, _ = seen_by(settings.model, Split(alphabet, strings, strings))
        self._missing = missing_rates(self._alphabet, self._strings)
        every = np.ones(self.log.unit.max() + 1, dtype=bool)
        self.steps = self.log.steps(
            self._refitted(every, "same", settings.seed).model if self.log.horizon else self._deployed(wfa)
        )

    @torch.no_grad()
    def prepare(self) -> tuple[Ensemble, list[Fold]]:
        """The work that does not depend on the policy."""
        return self._ensemble, self.folds

    @torch.no_grad()
    def judged(self, policy: Policy, names: Names, advice: int | None, *, cross_fit: bool) -> Judged:
        """names, advice: as in `InModel`."""
        adapted, ensemble = InModel(policy, names, self.log.data, advice, self._rng), self._ensemble
        folds, own = self.folds if cross_fit else [], self.log.data
        if own.allowed is not None:
            folds = [
                fold._replace(policy=InModel(fold.policy, own._names, own, None, *self._rng.spawn(1)))
                for fold in folds
            ]
        return Judged(self.log, self.steps, adapted, ensemble, folds, self._settings.seed)

    @cached_property
    def _halves(self) -> list[_Half]:
        return self._split(*_ALIKE)

    @cached_property
    def _ensemble(self) -> Ensemble:
        larger = self._split("roomy", "sceptical")
        return Ensemble([half.model for half in self._halves], [half.model for half in larger])

    @cached_property
    def folds(self) -> list[Fold]:
        log, settings = self.log, self._settings
        # Half a log may seem to hold a policy that never ends.
        objective = settings.objective
        objective = (
            objective
            if objective.horizon or objective.gamma < 1
            else dataclasses.replace(objective, gamma=_NEARLY_1)
        )

        def fold(known: _Half) -> Fold:
            effort = min(1, known.model.num_states / (1 - log.patience) / _FULL_EFFORT)
            agent = make_agent(
                known.model, objective, settings.planner, None, settings.seed,
                visits=known.visits, regularised=True, effort=max(_LEAST_EFFORT, effort),
            )  # fmt: skip
            if settings.shield:
                agent = shielded(agent, selected(log.data, known.steps), settings.seed)
            advance(1, "models")
            return Fold(known.steps, known.model, agent)

        halves = self._split("same") if objective.renewal else self._halves[:2]
        return self._ranks.shared(partial(side_by_side, fold), halves)

    def _split(self, *kinds: Kind) -> list[_Half]:
        """Two halves of each kind; none, if the log is all one unit."""
        tasks = []
        for kind in kinds:
            first = self._rng.permutation(self.log.unit.max() + 1) % 2 == 0
            if not first.all():
                tasks += [(units, kind, int(self._seeds.integers(2**31))) for units in (first, ~first)]
        return self._ranks.shared(partial(side_by_side, lambda task: self._refitted(*task)), tasks)

    def _refitted(self, units: NDArray, kind: Kind, seed: int) -> _Half:
        """The model of some units [units] of the log."""
        strings = self._strings.take(torch.from_numpy(np.flatnonzero(units[self.log.unit_of_piece])))
        model, counts = refitted(
            self._warm, self._alphabet, strings, kind, torch.Generator().manual_seed(seed)
        )
        wfa = as_wfa(model, Split(self._alphabet, strings, strings))
        advance(1, "models")
        return _Half(self._deployed(wfa), counts.visits.double().numpy(), units[self.log.unit])

    def _deployed(self, wfa: StochasticWFA) -> Model:
        """With its start as fitted. An agent's leans towards the middle of an episode."""
        return dataclasses.replace(wfa._deployed(self.log.data._names, 1, self._missing), trust=1.0)


def _searched(log: Logged, settings: Settings) -> tuple[StochasticWFA, Settings]:
    """A stochastic model of the log: it can be simulated, as a signed one cannot."""
    alphabet, strings = log.encoding.apply(log.data)
    split = Split(alphabet, *strings.shuffled(settings.generator()).head(_MOST_SEARCHED).hold_out())
    model = "tt" if settings.model == "tt" else "auto"  # a codebook's symbol must stay a factor of its own
    plain = dataclasses.replace(settings, model=model, init="auto", num_states=None, search=True)
    plain = with_model_chosen(split, plain)
    return searched_wfa(initial_wfa(split, plain), split, plain)[0], plain
