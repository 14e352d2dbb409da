"""The automaton that fine-tuning begins from."""

import dataclasses
import logging
import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.checks import MAX_CELLS, MAX_LEARNED_STATES, USE_TENSOR_TRAIN, check_cells
from torchwfa.data.encoding import count_joint, joined, partly_missing
from torchwfa.data.names import Names
from torchwfa.data.shard import WHOLE, Shard
from torchwfa.data.strings import Alphabet, Split
from torchwfa.learning.corpus import Corpus
from torchwfa.learning.likelihood import Likelihood
from torchwfa.learning.progress import Progress, Stored
from torchwfa.learning.refinement import refined
from torchwfa.learning.search import ROOMY, Search
from torchwfa.learning.settings import DENSE_MODELS, Settings, family_of
from torchwfa.learning.splitting import perturbed
from torchwfa.models.counts import Counts
from torchwfa.models.model import OPENING, Model
from torchwfa.models.process import ProcessWFA
from torchwfa.models.signed import SignedWFA
from torchwfa.models.stochastic import StochasticWFA
from torchwfa.spectral.clustering import cluster_counts
from torchwfa.spectral.offsets import fit_reward_offsets
from torchwfa.spectral.start import signed_start, spectrum_of

log = logging.getLogger(__name__)

_PRIOR_STEPS = 100_000
# Up to this many, a table of whole observations is cheap, and holds any dependence between the sensors.
_MOST_JOINT_OBSERVATIONS = 32


class Start(NamedTuple):
    wfa: ProcessWFA
    visits: NDArray | None
    """[k, actions], if its states have a meaning."""
    tried: dict[int, float]
    """As in `Search`."""


def with_model_chosen(split: Split, settings: Settings) -> Settings:
    if settings.model != "auto":
        return settings
    sizes = split.alphabet.factor_sizes
    factored = len(sizes) > 1 and (
        math.prod(sizes) > _MOST_JOINT_OBSERVATIONS or partly_missing(split.alphabet)
    )
    return dataclasses.replace(settings, model="tt" if factored else "stochastic")


def seen_by(model: str, split: Split) -> Split:
    """Only a tensor train reads the sensors one by one."""
    if model not in DENSE_MODELS:
        return split
    return Split(*joined(split.alphabet, split.train), joined(split.alphabet, split.held_out)[1])


def search_on(seen: Split, settings: Settings, generator: torch.Generator) -> Search:
    train, held_out = Corpus.of(seen.alphabet, seen.train), Corpus.of(seen.alphabet, seen.held_out)
    alphabet, k = seen.alphabet, np.arange(1, MAX_LEARNED_STATES + 1)
    emissions = len(alphabet.factor_sizes) * alphabet.num_actions * alphabet.num_readings
    most = np.count_nonzero(k * (alphabet.reward_levels.numel() * k + emissions) <= MAX_CELLS // 16)
    return Search(
        train,
        held_out,
        family_of(settings.model),
        settings.num_states,
        generator,
        int(most),
        settings.pause_at,
    )


def blank_wfa(model: str, names: Names, k: int, levels: Tensor) -> SignedWFA | StochasticWFA:
    """Room for stored weights. levels: [actions, levels]."""
    sizes = [count_joint(names.sizes)] if model in DENSE_MODELS else names.sizes
    if model == "signed":
        return SignedWFA(sizes[0], k, levels)
    check_cells("the transitions", *levels.shape, k, k)
    shapes = (2, k), (len(levels), k, levels.shape[1] * k), (1, k, 2), (len(sizes), 1, k, max(sizes))
    return StochasticWFA._of(Model.m_step(Counts(*map(torch.ones, shapes)), family_of(model), names), levels)


@torch.no_grad()
def visits_of(wfa: StochasticWFA, seen: Split) -> NDArray:
    """[k, actions]: how often each action is expected to have been taken in each state."""
    sweeps = (Corpus.of(seen.alphabet, strings).sweep(wfa._model()) for strings in seen[1:])
    return np.asarray(sum(sweep.counts.visits.double().numpy() for sweep in sweeps))


def _stored(wfa: StochasticWFA, seen: Split, tried: dict[int, float]) -> Stored:
    return wfa.state_dict() | {"visits": torch.from_numpy(visits_of(wfa, seen)), "tried": tried}


def start_of(stored: Stored, split: Split, settings: Settings) -> Start:
    k, alphabet = len(stored["reward_offsets"]), split.alphabet
    wfa = blank_wfa(settings.model, alphabet.names, k, alphabet.reward_levels)
    wfa.load_state_dict({name: own for name, own in stored.items() if name not in ("visits", "tried")})
    return Start(wfa, stored["visits"].numpy() if "visits" in stored else None, stored.get("tried", {}))


def starting_wfa(split: Split, shard: Shard, settings: Settings, progress: Progress) -> Start:
    """After the spectral start and the search."""
    seen = seen_by(settings.model, split)

    def searched() -> Stored:
        found, tried = searched_wfa(start.wfa, split, settings)
        return _stored(found, seen, tried)

    def counted() -> Stored:
        assert isinstance(start.wfa, StochasticWFA)
        model, visits = refined(start.wfa, seen, shard)
        return as_wfa(model, seen).state_dict() | {"visits": torch.from_numpy(visits), "tried": start.tried}

    initial = progress.stage("init", lambda: initial_wfa(split, settings, shard).state_dict())
    start = start_of(initial, split, settings)
    if settings.searches:
        start = start_of(progress.stage("search", partial(shard.ranks.led, searched)), split, settings)
        if shard.stored_steps:
            start = start_of(progress.stage("count", counted), split, settings)
    return start


def initial_wfa(split: Split, settings: Settings, shard: Shard = WHOLE) -> ProcessWFA:
    """The spectral solution, or random weights."""
    alphabet, strings, _ = seen = seen_by(settings.model, split)
    given, rng = None if settings.searches else settings.num_states, np.random.default_rng(settings.seed)
    _check_size(alphabet, settings)
    likelihood = Likelihood(Corpus.of(alphabet, strings.head(_PRIOR_STEPS)), family_of(settings.model))
    if settings.init == "random":
        flat = likelihood.m_step(likelihood.prior(given or ROOMY, alphabet.num_actions + 1))
        model = perturbed(likelihood, flat, 0.0, 1.0, settings.generator())
        if settings.model == "signed":
            return _as_signed(model, alphabet)
    else:
        spectrum = spectrum_of(alphabet, strings, settings.init, given, rng, settings.sketch_size, shard)
        log.info("The Hankel matrix has %d singular values above its noise", spectrum.rank)
        if settings.model == "signed":
            return signed_start(spectrum, alphabet, given)
        # The rank is a floor on the number of states. A search adds to it; otherwise, leave room.
        guess = spectrum.rank if settings.searches else max(ROOMY, spectrum.rank * 3 // 2)
        counts = shard.ranks.led(partial(cluster_counts, spectrum, given or guess, rng))
        model = perturbed(likelihood, likelihood.m_step(counts), 0.1, 0.5, settings.generator())
    return as_wfa(model, seen, offsets=not settings.searches)


def searched_wfa(wfa: ProcessWFA, split: Split, settings: Settings) -> tuple[StochasticWFA, dict[int, float]]:
    """The automaton with its states chosen from the data, and what the search tried."""
    seen = seen_by(settings.model, split)
    assert isinstance(wfa, StochasticWFA)
    search = search_on(seen, settings, settings.generator())
    with torch.no_grad(), search.watched():
        return as_wfa(search.padded(search.from_scratch(wfa._model())), seen), search.tried


def regrown(start: Start, split: Split, settings: Settings) -> Stored:
    """What `start_of` reads, for a search that goes on with more room."""
    assert isinstance(start.wfa, StochasticWFA)
    search = search_on(seen := seen_by(settings.model, split), settings, settings.generator())
    search.tried |= start.tried
    with search.watched():
        return _stored(as_wfa(search.resumed(start.wfa._model()), seen), seen, search.tried)


def as_wfa(model: Model, seen: Split, *, offsets: bool = True) -> StochasticWFA:
    wfa = StochasticWFA._of(model, seen.alphabet.reward_levels)
    if offsets:
        fit_reward_offsets(wfa, seen.alphabet, seen.train)
    return wfa


def _check_size(alphabet: Alphabet, settings: Settings) -> None:
    k, moves = settings.num_states or ROOMY, alphabet.reward_levels.shape
    if settings.model == "signed":
        check_cells("the signed automaton", *moves, alphabet.num_readings + 1, k, k, advice=USE_TENSOR_TRAIN)
    check_cells("the transitions", *moves, k, k)
    check_cells("the emissions", len(alphabet.factor_sizes), alphabet.num_actions, k, alphabet.num_readings)


def _as_signed(model: Model, alphabet: Alphabet) -> SignedWFA:
    events, k = alphabet.events, model.num_states
    operators = model.by_level()[events.action, :, events.level] * model.log_prob(events).exp()[:, None]
    starts = torch.cat([model.emission.probabilities[0, OPENING].T * model.start[0], model.start.flip(0)])
    wfa = SignedWFA(alphabet.num_readings, k, alphabet.reward_levels)
    wfa.load_weights(starts, events, operators, torch.ones(k))
    return wfa
