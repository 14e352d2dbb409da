"""EM over a whole stream, whose states were chosen on a sample."""

import logging

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.bars import advance, bar
from torchwfa.data.shard import PART_STEPS, Shard
from torchwfa.data.strings import Split
from torchwfa.learning.corpus import Corpus
from torchwfa.learning.likelihood import Likelihood
from torchwfa.models.counts import Counts
from torchwfa.models.model import Model
from torchwfa.models.stochastic import StochasticWFA

log = logging.getLogger(__name__)

_FEWEST_PASSES, _MOST_PASSES, _STEPS_IN_ALL = 3, 20, 4_000_000


@torch.no_grad()
def refined(wfa: StochasticWFA, seen: Split, shard: Shard) -> tuple[Model, NDArray]:
    """The model, and the visits [k, actions] behind it. Each rank counts its own shard."""
    model = wfa._model()
    likelihood = Likelihood(Corpus.of(seen.alphabet, seen.train.head(2 * PART_STEPS)), type(model.emission))
    steps = seen.train.num_steps + shard.stored_steps
    passes = int(np.clip(_STEPS_IN_ALL // steps, _FEWEST_PASSES, _MOST_PASSES))
    with bar("Counting the whole log", passes * steps / shard.ranks.size, "steps"):
        for number in range(1, passes + 1):
            log.info("Counting the whole log: pass %d of %d", number, passes)
            sums = [np.zeros(table.shape) for table in model.probabilities()]
            for alphabet, strings in shard.parts(seen.alphabet, seen.train):
                for total, table in zip(sums, Corpus.of(alphabet, strings).sweep(model).counts, strict=True):
                    total += table.numpy()
                advance(strings.num_steps, "steps")
            counts = Counts(*(torch.from_numpy(total).float() for total in shard.ranks.summed(sums)))
            model = likelihood.m_step(counts)
    return model, counts.visits.double().numpy()
