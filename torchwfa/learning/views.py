"""How the learner reads a log's sensors. Where there is a choice, held-out returns make it."""

from __future__ import annotations

import copy
import logging
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.data.encoding import Encoding
from torchwfa.data.selection import selected, subsampled
from torchwfa.data.series import firsts
from torchwfa.data.strings import missing_rates
from torchwfa.data.support import CLEAR_Z
from torchwfa.data.trajectories import MISSING, Trajectories
from torchwfa.evaluation.off_policy.logged import Logged
from torchwfa.learning.codebook.fitting import codable, coding_of, warn_of_idle_gauges
from torchwfa.learning.codebook.series import blocks, outcomes, ranked
from torchwfa.learning.corpus import Corpus
from torchwfa.learning.likelihood import Likelihood
from torchwfa.learning.progress import Stored
from torchwfa.learning.search import ASCENT_STEPS, ROOMY
from torchwfa.learning.settings import CODEBOOK, EPOCHS, Settings
from torchwfa.learning.splitting import perturbed
from torchwfa.models.coding import Coding
from torchwfa.models.emissions.categorical import Categorical
from torchwfa.models.stored import coding_from_stored, coding_to_stored
from torchwfa.policies.agent import Agent
from torchwfa.policies.codebook_agent import CodebookAgent

log = logging.getLogger(__name__)

_MOST_STEPS, _HELD_OUT_EVERY = 100_000, 4


@dataclass(frozen=True, eq=False)
class View:
    coding: Coding | None = None
    at_start: tuple[int, ...] = ()
    """Sensors, of the coded log if there is one, that are read only before an episode's first action."""

    def __call__(self, data: Trajectories) -> Trajectories:
        data = data if self.coding is None else self.coding(data)
        if self.at_start:
            data, own = copy.copy(data), list(self.at_start)
            first, data.observation = data.first_observation.copy(), data.observation.copy()
            first[:, own] = np.maximum(
                first[:, own], np.maximum.reduceat(data.observation[:, own], firsts(data.lengths))
            )
            data.first_observation, data.observation[:, own] = first, MISSING
        return data

    def settings(self, given: Settings) -> Settings:
        """A symbol is soft, so it must be a factor of its own. No search moves a codebook; descent does."""
        epochs = EPOCHS if given.max_epochs is None else given.max_epochs
        return given if self.coding is None else replace(given, model="tt", max_epochs=epochs)

    def agent(self, planned: Agent) -> Agent:
        """One for the log's own readings."""
        return planned if self.coding is None else CodebookAgent(planned, self.coding)

    def to_stored(self) -> Stored:
        return {"coding": self.coding and coding_to_stored(self.coding), "at_start": list(self.at_start)}

    @classmethod
    def from_stored(cls, stored: Stored) -> View:
        if not any(stored.values()):
            return AS_LOGGED
        return cls(stored["coding"] and coding_from_stored(stored["coding"]), tuple(stored["at_start"]))


AS_LOGGED = View()


@torch.no_grad()
def view_of(data: Trajectories, settings: Settings) -> View:
    """A codebook or bins; and what is constant in an episode, at every step or only at its start."""
    if not (data._names.gauges or data._names.shown.sensors or settings.model == CODEBOOK):
        return AS_LOGGED
    data = subsampled(data, _MOST_STEPS, np.random.default_rng([settings.seed, 8]))
    warn_of_idle_gauges(data)
    if settings.model not in ("auto", CODEBOOK):
        return AS_LOGGED
    trials, gauges, view = _Trials(data, settings), codable(data), AS_LOGGED
    binned = len(set(gauges) & set(dict(data._names.bins)))
    if settings.model == CODEBOOK:
        if not gauges:
            raise ValueError(
                "model=codebook needs a few hundred steps of a sensor of numbers that varies. Name it in "
                "bins, with no count or edges; or use model=auto"
            )
        view = View(coding_of(data, gauges, settings.generator()))
    elif binned or len(gauges) > 1:  # a lone gauge of whole numbers has a bin for each, which loses nothing
        coding = coding_of(selected(data, ~trials.held_out), gauges, settings.generator())
        # A tie goes to the simpler reading. Several gauges' bins make far more observations than a codebook.
        simpler = binned > 1 and len(coding.symbols) > 1
        if (lead := trials.lead(View(coding), view)) > (-CLEAR_Z if simpler else CLEAR_Z):
            view = View(coding)
        log.debug("The codebook leads the bins by %.1f standard errors", lead)
    if view.coding is not None:
        log.info("Reading %d gauges through a codebook of %d symbols", len(gauges), len(view.coding.symbols))
    if settings.searches and (constants := _constants(view(data))):
        # Shown at every step, a constant makes the model keep a copy of its states for each value.
        once = replace(view, at_start=constants)
        view = once if trials.lead(once, view) > -1 else view  # the one-standard-error rule
    return view


def _constants(data: Trajectories) -> tuple[int, ...]:
    """Among several sensors, those that differ between episodes, and are repeated unchanged within them."""
    if len(data._names.shown.sizes) < 2:
        return ()
    begins, found = firsts(data.lengths), []
    for j, (after, first) in enumerate(zip(data.observation.T, data.first_observation.T, strict=True)):
        value = np.maximum.reduceat(after, begins)
        steady = ((after < 0) | (after == value.repeat(data.lengths))).all() and (first == value)[
            value >= 0
        ].all()
        if (
            steady
            and len(np.unique(value[value >= 0])) > 1
            and np.count_nonzero(after >= 0) > 2 * len(begins)
        ):
            found.append(j)
    return tuple(found) if len(found) < len(data._names.shown.sizes) else ()


class _Trials:
    """Likelihoods of different readings cannot be compared, but what they foretell of the rewards can.

    Each view gets one quick model. Its beliefs are regressed on what each action led to.
    """

    def __init__(self, data: Trajectories, settings: Settings) -> None:
        self._data, self._settings, self._block = data, settings, blocks(data)
        self.held_out = self._block % _HELD_OUT_EVERY == _HELD_OUT_EVERY - 1

    def lead(self, view: View, other: View) -> float:
        """By how many standard errors the first predicts the held-out episodes better."""
        gains = np.bincount(self._block[self.held_out], self._errors(other) - self._errors(view))
        return float(gains.sum() / (np.linalg.norm(gains) or 1))

    def _errors(self, view: View) -> NDArray:
        """[held-out steps]"""
        data, action, known = view(self._data), ranked(self._data.action), ~self.held_out
        encoding = Encoding.fit(data, [np.zeros(1)] * len(data.actions))  # a sample may lack a rare action
        alphabet, strings = encoding.apply(selected(data, known))
        likelihood = Likelihood(Corpus.of(alphabet, strings), Categorical)
        flat = likelihood.m_step(likelihood.prior(ROOMY, 2))
        model = likelihood.ascend(
            perturbed(likelihood, flat, 0.0, 1.0, self._settings.generator()), ASCENT_STEPS
        )
        model = replace(
            model.with_logits([own.double() for own in model.logits()]),
            missing=missing_rates(alphabet, strings),
        )
        belief = Logged(data, encoding, self._settings.objective).steps(model).belief[:, 0].astype(float)
        errors = outcomes(data)
        for taken in np.unique(action):
            own = belief[rows := (action == taken) & known]
            weights = np.linalg.solve(own.T @ own + np.eye(ROOMY), own.T @ errors[rows])
            errors[action == taken] -= belief[action == taken] @ weights
        return (errors[self.held_out] ** 2).sum(axis=1)
