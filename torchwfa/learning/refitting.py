"""`refit`: go on learning from where a saved agent stands."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.data.encoding import check_trajectories, split_of
from torchwfa.data.histories import columns_of
from torchwfa.data.names import Names, positions
from torchwfa.data.restrictions import binned_at
from torchwfa.data.strings import missing_rates
from torchwfa.data.trajectories import Trajectories
from torchwfa.learning.codebook.fitting import described
from torchwfa.learning.conclusion import concluded, estimate_of
from torchwfa.learning.likelihood import Likelihood
from torchwfa.learning.pipeline import run_pipeline
from torchwfa.learning.settings import Settings
from torchwfa.learning.start import as_wfa, search_on, seen_by, visits_of
from torchwfa.learning.views import AS_LOGGED, View
from torchwfa.models.counts import Counts
from torchwfa.models.model import OPENING, Model
from torchwfa.planning.solve import make_agent
from torchwfa.policies.agent import Agent, check_agent
from torchwfa.policies.choice import ASKED
from torchwfa.policies.codebook_agent import CodebookAgent
from torchwfa.threads import serial_blas

_WEIGHT = 1000.0  # of the old automaton, against one imagined step of the new log


@serial_blas()
@torch.no_grad()
def refit(
    agent: Agent, data: Trajectories, seed: int = 0, *, estimate: bool = True, shield: bool = True
) -> Agent:
    """A new agent for a longer log, which holds the old steps too. It keeps the agent's objective, bins and
    codebook, and its search goes on from the agent's states. The log may have new actions and readings.
    An agent of another candidate than the model's plan is learned afresh.
    """
    old, objective = check_agent(agent)._on_symbols._model, agent._objective
    check_trajectories(data)
    settings = Settings(
        **objective.to_stored(), seed=seed, estimate=estimate, shield=shield,
        model="tt" if old.num_factors > 1 or agent._on_symbols is not agent else "stochastic",
    )  # fmt: skip
    data = _as_read_by(agent, data)
    if agent._planned is not agent:
        asked = agent.choice.winner if agent.choice and agent.choice.reason == ASKED else "auto"
        return run_pipeline(data, replace(settings, model="auto", candidate=asked)).agent
    lives, view = objective.as_learned(data), AS_LOGGED
    if isinstance(agent, CodebookAgent):
        view = View(described(replace(agent._coding, names=lives._names), lives))
    seen = seen_by(settings.model, split_of(coded := view(lives), settings.generator()))
    search = search_on(seen, settings, settings.generator())
    start = _carried_over(old, search.likelihood, by_name=view.coding is None)
    wfa = as_wfa(search.with_held_out(search.onward(start, 0.0, final=True)), seen)
    model = wfa._deployed(coded._names, int((~lives._midway).sum()), missing_rates(seen.alphabet, seen.train))
    planned = make_agent(
        model, objective, settings.planner, None, seed, visits=visits_of(wfa, seen), regularised=True
    )
    new = concluded(planned, view, data, settings)
    new.estimate = estimate_of(new, view, wfa, data, settings) if estimate else None
    return new


def _as_read_by(agent: Agent, data: Trajectories) -> Trajectories:
    names, theirs = agent._names.shown, data._names.shown
    if columns_of(names, theirs).tolist() != list(range(len(theirs.sizes))):
        raise ValueError(f"give a log of the agent's sensors, in its order: {', '.join(names.labels)}")
    for j, edges in names.bins:
        if dict(theirs.bins).get(j) != edges:
            data = binned_at(data, j, edges)
            data._names = data._names.measuring(j, None, gauge=j in names.gauges)
    if agent.sees_rewards != data.sees_rewards:
        raise ValueError(f"read the log with sees_rewards={agent.sees_rewards}, as the agent's was")
    return data


def _carried_over(old: Model, likelihood: Likelihood, *, by_name: bool) -> Model:
    """The same states, for the new log's names. Whatever is new begins the same in every state.

    by_name: whether to match the first sensor's readings so. A codebook's symbols keep their order.
    """
    k, names = old.num_states, likelihood.alphabet.names
    action = torch.from_numpy(positions(names.actions, old.names.actions))
    known, contexts = (action >= 0)[:, None, None], torch.cat([action.clamp(min=0), torch.tensor([OPENING])])
    contexts = old.context[contexts] if old.num_contexts > 2 else torch.arange(old.num_contexts)
    prior = likelihood.prior(k, len(contexts))
    levels = prior.transition.unflatten(2, (-1, k)).sum(dim=3, keepdim=True)
    transition = (levels * old.by_level().sum(dim=2)[action, :, None]).flatten(2) * known
    emission = torch.zeros(prior.emission.shape)
    for table, shown, place in zip(
        emission, old.emission.probabilities, _places(old, names, by_name), strict=True
    ):
        table[..., : len(place)] = shown[contexts][..., place] * torch.from_numpy(place >= 0)
    counts = Counts(
        *(_WEIGHT * own.float() for own in (old.start, transition, old.termination[contexts], emission))
    )
    return likelihood.m_step(counts, 1)


def _places(old: Model, names: Names, by_name: bool) -> list[NDArray]:
    """For each factor, where its readings were [readings]; or −1."""
    places = list(map(positions, names.readings, old.names.readings))
    places[0] = places[0] if by_name else np.arange(len(places[0]))
    if old.num_factors == len(places):
        return places
    digits = np.stack(np.meshgrid(*places, indexing="ij")).reshape(len(places), -1)
    return [
        np.where(
            digits.min(axis=0) < 0, -1, np.ravel_multi_index(tuple(digits), old.names.sizes, mode="clip")
        )
    ]
