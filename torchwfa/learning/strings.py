"""Learn a distribution over strings, as a process that shows one symbol at each step.

With one action that is a hidden Markov model. With the symbol before as the action, it is a probabilistic
automaton whose moves depend on the symbol. The search tries both.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from torchwfa.automata.wfa import WFA
from torchwfa.checks import MAX_LEARNED_STATES, check_cells, check_count
from torchwfa.data.encoding import cut
from torchwfa.data.events import Events
from torchwfa.data.names import Names
from torchwfa.data.strings import Alphabet, held_out_steps
from torchwfa.data.words import AnyStrings, NamedStrings, Words
from torchwfa.deadline import seconds_left, time_limit
from torchwfa.kernels.clusters import k_means
from torchwfa.learning.corpus import Corpus
from torchwfa.learning.em import Fit
from torchwfa.learning.merging import pruned
from torchwfa.learning.search import ROOMY, Search, climbed
from torchwfa.learning.smoothing import smoothed
from torchwfa.learning.splitting import perturbed
from torchwfa.models.emissions.categorical import Categorical
from torchwfa.models.model import Model
from torchwfa.spectral.substrings import embedded_prefixes

LONGEST = 500
"""Longer strings are read in pieces."""

_SPECTRAL_STEPS, _CLUSTERED = 500_000, 10_000
_MOST_STATES, _MOST_WEIGHTS, _MOST_RESULT_CELLS = 192, 2**19, 2**25
_FEW_STEPS, _ENOUGH_HELD_OUT = 50_000, 2000
_TRIES, _SHARE = 4, 0.5  # as in `Search.grown`
# EM then reads every string, those held out too.
_MOST_PASSES, _FINAL_STEPS = 8, 4_000_000


@torch.no_grad()
def fit_strings(
    strings: AnyStrings | NamedStrings,
    num_symbols: int | None = None,
    seed: int = 0,
    *,
    num_states: int | None = None,
    tokens: Sequence[str] | None = None,
    seconds: float | None = None,
) -> WFA:
    """A probability distribution over all finite strings, as a float64 `WFA`. No string has probability 0.

    Args:
        strings: drawn independently from the distribution, with their repeats. Each is a list of integers
            from 0; or a list of named tokens; or a text, whose tokens are its characters.
        num_symbols: by default, one more than the largest symbol.
        num_states: by default, as many as the data support. Any beyond those are copies of the others.
        tokens: the name of each symbol; by default, those that occur, sorted. They become `wfa.tokens`.
        seconds: after about this long, the search ends with the best automaton so far.
    """
    with time_limit(seconds):
        words, tokens = Words.named(strings, tokens)
        if tokens is not None and num_symbols not in (None, len(tokens)):
            raise ValueError(
                f"there are {len(tokens)} tokens, but num_symbols is {num_symbols}; leave it out"
            )
        wfa = _fitted(words, words.alphabet_size(len(tokens) if tokens else num_symbols), seed, num_states)
    wfa.tokens = tokens
    return wfa


def _fitted(words: Words, num_symbols: int, seed: int, num_states: int | None) -> WFA:
    if len(words.lengths) == 0:
        raise ValueError("there are no strings to learn from")
    if num_states is not None:
        check_count("num_states", num_states, most=MAX_LEARNED_STATES)
        check_cells("B", num_symbols, num_states, num_states, advice="lower num_states")
    rng = np.random.default_rng(check_count("seed", seed, least=0))
    generator = torch.Generator().manual_seed(int(seed) % 2**63)
    forms = [corpus_of(words, num_symbols, by_symbol=by_symbol) for by_symbol in (False, True)]
    order, steps = rng.permutation(len(forms[0])), forms[0].num_positions
    held = max(1, len(order) * max(held_out_steps(steps), min(steps // 4, _ENOUGH_HELD_OUT)) // steps)
    train, held_out = order[: max(1, len(order) - held)], order[-held:]
    head, starts = forms[0].take(train).head(_SPECTRAL_STEPS), []
    move, tokens = head.positions()
    prefixes, rank = embedded_prefixes(tokens[:, 0], move < 0, head.text.start, rng)
    for corpus in forms:
        most = min(
            _MOST_STATES,
            math.isqrt(_MOST_WEIGHTS // corpus.alphabet.num_actions),
            math.isqrt(_MOST_RESULT_CELLS // num_symbols),
        )
        search = Search(corpus.take(train), corpus.take(held_out), Categorical, num_states, generator, most)
        k = min(most, _MOST_STATES // 2, math.ceil(3 * rank / ROOMY) * ROOMY)  # the rank is only a floor
        path = (prefixes @ k_means(rng.choice(prefixes, _CLUSTERED), k, rng).T).argmax(axis=1)
        start = search.likelihood.m_step(corpus.take(train[: len(head)]).counts_along(path, k, 1), 1)
        with time_limit(seconds_left() / 2):
            fit = climbed(search.likelihood, perturbed(search.likelihood, start, 0.1, 0.1, generator))
        starts.append(_Start(search, corpus, fit))
    # On a small sample spare states mislead, and merging them is quick.
    if steps < _FEW_STEPS:
        starts = [start.pruned() for start in starts]
    search, corpus, fit = max(starts, key=_Start.evidence).pruned()
    with search.watched():
        model, corpus = (
            search.finished(search.validated(search.grown(fit, _TRIES, _SHARE))),
            corpus.distinct(),
        )
    for _ in range(min(_MOST_PASSES, math.ceil(_FINAL_STEPS / steps))):
        model = smoothed(search.likelihood, corpus.sweep(model).counts)
        if not seconds_left():
            break
    return _as_wfa(search.padded(model))


class _Start(NamedTuple):
    search: Search
    corpus: Corpus
    fit: Fit

    def pruned(self) -> "_Start":
        return self._replace(fit=self.search.validated(pruned(self.search.likelihood, self.fit)))

    def evidence(self) -> float:
        return self.fit.score + self.search.held_out(self.fit)


def corpus_of(words: Words, size: int, *, by_symbol: bool) -> Corpus:
    """A string's tokens are its symbols and then `size`, for the end. The first is its opening."""
    tokens = torch.from_numpy(np.insert(words.symbols, words.lengths.cumsum(), size))
    lengths, _, begins = map(torch.from_numpy, cut(words.lengths + 1, LONGEST))
    firsts = lengths.cumsum(0) - lengths
    later = torch.from_numpy(np.delete(np.arange(len(tokens)), firsts.numpy()))
    pairs, symbols = (tokens[later - 1] * by_symbol * (size + 1) + tokens[later]).unique(return_inverse=True)
    action, token = pairs // (size + 1), pairs[:, None] % (size + 1)
    events = Events(action, 0 * action, token % size, token == size, token[:, 0] == size)
    readings = tuple(map(str, range(size)))
    names = Names(readings if by_symbol else readings[:1], (readings,))
    alphabet = Alphabet(events, (size,), torch.zeros(len(names.actions), 1, dtype=torch.float64), names)
    return Corpus.flat(alphabet, tokens[firsts, None], ~begins, lengths - 1, symbols)


def _as_wfa(model: Model) -> WFA:
    """In float64, where a rare end is not lost in rounding: B_σ = diag(P(σ | state)) · transition[σ]."""
    tables = (table.double() for table in model.probabilities())
    start, transition, termination, emission = (table / table.sum(dim=-1, keepdim=True) for table in tables)
    goes_on, ends = termination[0].T
    return WFA.from_tensors(start[0], (emission[0, 0].T * goes_on)[:, :, None] * transition, ends)
