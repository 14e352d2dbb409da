"""The automaton that fine-tuning begins from."""

import logging

import torch

from torchwfa.automata.process import ProcessWFA
from torchwfa.automata.signed import SignedWFA
from torchwfa.automata.stochastic import StochasticWFA
from torchwfa.checks import check_cells
from torchwfa.data.strings import Alphabet, Split, Strings
from torchwfa.spectral.offsets import fit_reward_offsets
from torchwfa.spectral.start import Spectrum
from torchwfa.training.likelihood import Likelihood
from torchwfa.training.search import ROOMY, blur, search_states
from torchwfa.training.settings import Settings

log = logging.getLogger(__name__)

# The search makes several passes for each merge, and gains little from more steps than this.
_MAX_SEARCH_STEPS = 1_000_000


def initial_wfa(split: Split, settings: Settings) -> ProcessWFA:
    """The spectral solution, or random weights."""
    alphabet, strings, _ = split
    given = None if settings.searches else settings.num_states
    matrices = max(alphabet.num_events, alphabet.num_actions * alphabet.num_observations)
    largest = settings.num_states or ROOMY
    check_cells("a matrix for each action, observation and reward level", matrices, largest, largest)
    if settings.init == "random":
        wfa = _random(alphabet, strings, given or ROOMY, settings)
    else:
        spectrum = Spectrum(alphabet, strings, settings.seed, given or 0)
        log.info("The Hankel matrix has %d singular values above its noise", spectrum.rank)
        if settings.model == "signed":
            k = given or spectrum.rank
            return spectrum.signed_start(rank=min(k, spectrum.rank), num_states=k)
        likelihood = Likelihood(alphabet, strings)
        # The rank is a floor on the number of states. A search adds to it; otherwise, leave room.
        guess = spectrum.rank if settings.searches else max(ROOMY, spectrum.rank * 3 // 2)
        counts = spectrum.stochastic_start(given or guess)
        tables = blur(
            likelihood, likelihood.estimate(counts), share=0.1, noise=0.5, generator=settings.generator()
        )
        wfa = StochasticWFA.from_tables(tables, alphabet.reward_levels)
    fit_reward_offsets(wfa, alphabet, strings)
    return wfa


def searched_wfa(wfa: ProcessWFA, split: Split, settings: Settings) -> ProcessWFA:
    """The automaton with its states chosen from the data, where the settings ask for that."""
    if not (settings.searches and isinstance(wfa, StochasticWFA)):
        return wfa
    alphabet, strings, held_out = split
    likelihood = Likelihood(alphabet, strings.head(_MAX_SEARCH_STEPS))
    with torch.no_grad():
        start = wfa.tables()
    with torch.enable_grad():
        tables = search_states(likelihood, held_out, start, settings.num_states, settings.generator())
    wfa = StochasticWFA.from_tables(tables, alphabet.reward_levels)
    fit_reward_offsets(wfa, alphabet, strings)
    return wfa


def _random(alphabet: Alphabet, strings: Strings, k: int, settings: Settings) -> ProcessWFA:
    likelihood = Likelihood(alphabet, strings)
    tables = blur(likelihood, likelihood.uninformed(k), share=0.0, noise=1.0, generator=settings.generator())
    if settings.model == "stochastic":
        return StochasticWFA.from_tables(tables, alphabet.reward_levels)
    wfa = SignedWFA(alphabet.num_observations, k, alphabet.reward_levels)
    wfa.load_weights(tables.starts(), alphabet.events, tables.event_operators(alphabet.events), torch.ones(k))
    return wfa
