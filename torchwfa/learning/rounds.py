"""A model that is refitted, from where it stood, each time that the data grows."""

import dataclasses
import time

import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.data.encoding import split_of
from torchwfa.data.strings import missing_rates
from torchwfa.data.trajectories import Trajectories
from torchwfa.learning.progress import Progress, Stored
from torchwfa.learning.settings import CODEBOOK, Settings, family_of
from torchwfa.learning.start import as_wfa, initial_wfa, search_on, seen_by, visits_of, with_model_chosen
from torchwfa.learning.views import AS_LOGGED, View, view_of
from torchwfa.models.counts import normalised
from torchwfa.models.model import Model
from torchwfa.models.stochastic import StochasticWFA


class GrowingModel:
    def __init__(self, settings: Settings) -> None:
        settings.check_grows()
        self._settings, self._generator = settings, settings.generator()
        self._last: Stored | None = None
        self._overspent = self.init_seconds = 0.0
        self._due = 0  # the steps at which growth is next tried

    @torch.no_grad()
    def refit(self, data: Trajectories, *, final: bool, effort: float = 1.0) -> tuple[Model, NDArray, View]:
        """The model, the visits [k, actions] behind it, and how it reads. `data` extends the last call's.

        Gauges get new bins or symbols each time, so their model begins again. effort: scales the work.
        """
        measured = bool(data._names.gauges) or self._settings.model == CODEBOOK
        view, logged = view_of(data, self._settings) if measured else AS_LOGGED, data
        split = split_of(data := view(data), self._settings.generator())
        settings = with_model_chosen(split, view.settings(self._settings))
        self._settings, self._last = (self._settings, None) if measured else (settings, self._last)
        seen = seen_by(settings.model, split)
        search, levels = search_on(seen, settings, self._generator), seen.alphabet.reward_levels
        search.budget *= effort
        if self._last is None:
            began, initial = time.perf_counter(), initial_wfa(split, settings)
            self.init_seconds += time.perf_counter() - began
            assert isinstance(initial, StochasticWFA)
            model = search.from_scratch(initial._model())
        else:
            start, transition, termination, weights = self._last["weights"]
            emission = family_of(settings.model)(weights, data._names.readings)
            last = Model(data._names, start, transition, termination, emission)
            last, grow = with_levels(last, self._last["levels"], levels), final or data.num_steps >= self._due
            model = search.onward(last, self._overspent, final=final, grow=grow)
            if grow and model.num_states <= last.num_states:  # the doubling trick
                self._due = 2 * data.num_steps
        weights = [model.start, model.transition, model.termination, model.emission.weights]
        self._last, self._overspent = {"weights": weights, "levels": levels}, search.overspent
        if final and settings.epochs:
            from torchwfa.learning.finetune import descended  # Lightning is slow to import

            wfa = as_wfa(search.padded(model), seen)
            view = descended(wfa, visits_of(wfa, seen), logged, view, settings, Progress())[0]
        else:
            wfa = as_wfa(search.padded(search.with_held_out(model)), seen)
        missing = missing_rates(seen.alphabet, seen.train)
        return wfa._deployed(data._names, data.num_episodes, missing), visits_of(wfa, seen), view

    def to_stored(self) -> Stored:
        return {
            "model": self._settings.model,
            "generator": self._generator.get_state(),
            "last": self._last,
            "overspent": float(self._overspent),
            "init_seconds": self.init_seconds,
            "due": self._due,
        }

    def restore(self, stored: Stored) -> None:
        self._settings = dataclasses.replace(self._settings, model=stored["model"])
        self._generator.set_state(stored["generator"])
        self._last = (
            _before_version_4(*stored["last"]) if isinstance(stored["last"], list) else stored["last"]
        )
        self._overspent, self.init_seconds = stored["overspent"], stored["init_seconds"]
        self._due = stored.get("due", 0)


def with_levels(model: Model, old: Tensor, new: Tensor) -> Model:
    """Onto other reward levels [actions, levels]: each old level passes to the nearest new one."""
    nearest = (old[:, :, None] - new[:, None]).abs().argmin(dim=2)
    members = torch.nn.functional.one_hot(nearest, new.shape[1]).to(model.transition.dtype)
    return dataclasses.replace(
        model, transition=torch.einsum("aslt,alm->asmt", model.by_level(), members).flatten(2)
    )


def _before_version_4(
    start: Tensor, first: Tensor, transition: Tensor, emission: Tensor, levels: Tensor
) -> Stored:
    """The end was the first factor's last reading, and the opening had a table of its own."""
    ends = torch.nn.functional.pad(emission[0, ..., -1], (0, 0, 0, 1))
    readings = torch.cat([emission[..., :-1], first[:, None]], dim=1)
    termination = normalised(torch.stack([1 - ends, ends], dim=2))
    return {"weights": [start, transition, termination, normalised(readings)], "levels": levels}
