"""Learn a distribution over strings, as a process that shows one symbol at each step.

With one action that is a hidden Markov model. With the symbol before as the action, it is a probabilistic
automaton whose moves depend on the symbol. The search tries both.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from torchwfa.automata.wfa import WFA
from torchwfa.checks import MAX_LEARNED_STATES, check_cells, check_count, check_seed
from torchwfa.data.events import Events
from torchwfa.data.names import Names
from torchwfa.data.pieces import Pieces
from torchwfa.data.strings import Alphabet, held_out_steps
from torchwfa.data.words import AnyStrings, Words
from torchwfa.learning.corpus import Corpus
from torchwfa.learning.em import Fit
from torchwfa.learning.merging import pruned
from torchwfa.learning.search import ROOMY, Search
from torchwfa.learning.smoothing import smoothed
from torchwfa.learning.splitting import perturbed
from torchwfa.models.emissions.categorical import Categorical
from torchwfa.models.model import Model
from torchwfa.spectral.substrings import Substrings

_MOST_STATES, _MOST_WEIGHTS, _MOST_RESULT_CELLS = 192, 2**19, 2**25
_FEW_STEPS, _ENOUGH_HELD_OUT = 50_000, 2000
_TRIES, _SHARE = 4, 0.5  # as in `Search.grown`
# EM then reads every string, those held out too.
_MOST_PASSES, _FINAL_STEPS = 8, 4_000_000


@torch.no_grad()
def fit_strings(
    strings: AnyStrings, num_symbols: int | None = None, seed: int = 0, *, num_states: int | None = None
) -> WFA:
    """A probability distribution over all finite strings, as a float64 `WFA`. No string has probability 0.

    Args:
        strings: lists of integers from 0, drawn independently from the distribution, with their repeats.
        num_symbols: by default, one more than the largest symbol.
        num_states: by default, as many as the data support. Any beyond those are copies of the others.
    """
    words = Words.of(strings)
    num_symbols = words.alphabet_size(num_symbols)
    if len(words.lengths) == 0:
        raise ValueError("there are no strings to learn from")
    if num_states is not None:
        check_count("num_states", num_states, most=MAX_LEARNED_STATES)
        check_cells("B", num_symbols, num_states, num_states, advice="lower num_states")
    rng = np.random.default_rng(check_seed(seed))
    pieces = Pieces.of(words, num_symbols)
    pieces, generator = pieces.take(rng.permutation(len(pieces.lengths))), torch.Generator().manual_seed(seed)
    steps, count = len(pieces.tokens), len(pieces.lengths)
    held = max(1, count * max(held_out_steps(steps), min(steps // 4, _ENOUGH_HELD_OUT)) // steps)
    train, held_out = slice(max(1, count - held)), slice(-held, None)
    substrings, starts = Substrings(pieces.take(train), rng), []
    for by_symbol in (False, True):
        held_weights = _MOST_WEIGHTS // num_symbols
        most = min(_MOST_STATES, math.isqrt(held_weights if by_symbol else _MOST_RESULT_CELLS // num_symbols))
        corpus, k = corpus_of(pieces, by_symbol=by_symbol), min(most, held_weights, _roomy(substrings.rank))
        search = Search(corpus.take(train), corpus.take(held_out), Categorical, num_states, generator, most)
        counts = corpus.take(slice(len(substrings.pieces.lengths))).counts_along(substrings.states(k), k, 1)
        start = perturbed(search.likelihood, search.likelihood.m_step(counts, 1), 0.1, 0.1, generator)
        starts.append(_Start(search, corpus, search.climbed(start)))
    # On a small sample spare states mislead, and merging them is quick.
    if steps < _FEW_STEPS:
        starts = [start.pruned() for start in starts]
    search, corpus, fit = max(starts, key=_Start.evidence).pruned()
    model, corpus = search.finished(search.validated(search.grown(fit, _TRIES, _SHARE))), corpus.distinct()
    for _ in range(min(_MOST_PASSES, math.ceil(_FINAL_STEPS / steps))):
        model = smoothed(search.likelihood, corpus.sweep(model).counts)
    return _as_wfa(model)


class _Start(NamedTuple):
    search: Search
    corpus: Corpus
    fit: Fit

    def pruned(self) -> "_Start":
        return self._replace(fit=self.search.validated(pruned(self.search.likelihood, self.fit)))

    def evidence(self) -> float:
        return self.fit.score + self.search.held_out(self.fit)


def _roomy(rank: int) -> int:
    """The rank is only a floor on the number of states."""
    return min(math.ceil(3 * rank / ROOMY) * ROOMY, _MOST_STATES // 2)


def corpus_of(pieces: Pieces, *, by_symbol: bool) -> Corpus:
    """Each piece opens with its first token, and each later one is an event."""
    tokens, size = torch.from_numpy(pieces.tokens), pieces.num_symbols
    later = torch.from_numpy(np.delete(np.arange(len(tokens)), pieces.begins))
    pairs, symbols = (tokens[later - 1] * by_symbol * (size + 1) + tokens[later]).unique(return_inverse=True)
    action, token = pairs // (size + 1), pairs[:, None] % (size + 1)
    events = Events(action, 0 * action, token % size, token == size, token[:, 0] == size)
    names = tuple(map(str, range(size)))
    actions = names if by_symbol else names[:1]
    alphabet = Alphabet(
        events, (size,), torch.zeros(len(actions), 1, dtype=torch.float64), Names(actions, (names,))
    )
    midway, lengths = torch.from_numpy(pieces.midway), torch.from_numpy(pieces.lengths - 1)
    return Corpus.flat(alphabet, tokens[pieces.begins, None], midway, lengths, symbols)


def _as_wfa(model: Model) -> WFA:
    """In float64, where a rare end is not lost in rounding: B_σ = diag(P(σ | state)) · transition[σ]."""
    tables = (table.double() for table in model.probabilities())
    start, transition, termination, emission = (table / table.sum(dim=-1, keepdim=True) for table in tables)
    goes_on, ends = termination[0].T
    return WFA.from_tensors(start[0], (emission[0, 0].T * goes_on)[:, :, None] * transition, ends)
