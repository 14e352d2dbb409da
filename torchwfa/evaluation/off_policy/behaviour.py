"""The return of the policy that made a log, on the same terms as any other policy's."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.automata.value import discounted_value
from torchwfa.data.series import firsts
from torchwfa.evaluation.off_policy.doubly_robust import DoublyRobust
from torchwfa.evaluation.off_policy.linearised import UNSEEN_OUTCOMES, Linearised


class Behaviour(NamedTuple):
    estimate: Linearised
    """From the chain of the logged beliefs' cells. Like a model, it takes every age of an episode alike."""
    residuals: NDArray
    """[steps]: the chain's Bellman residuals."""
    surprises: NDArray
    """[episodes]: what each really earned from its start, less what the chain expected."""


def behaviour_of(method: DoublyRobust) -> Behaviour:
    """On that method's log and cells."""
    log, cell, next_cell, count = method.log, method.cell, method.next_cell, method.cells.count
    data, gamma, goes_on = log.data, log.gamma, ~log.ends
    # A cell that is never left is given the log's average step.
    flows, visits = np.zeros((count, count)), np.bincount(cell, minlength=count)
    np.add.at(flows, (cell, next_cell), goes_on)
    chain = np.where(visits[:, None] > 0, flows / visits[:, None].clip(min=1), flows.sum(axis=0) / len(cell))
    rewards = np.where(
        visits > 0, np.bincount(cell, data.reward, count) / visits.clip(min=1), data.reward.mean()
    )
    values = discounted_value(chain, rewards, gamma)
    residuals = data.reward + gamma * values[next_cell] * goes_on - values[cell]

    opens = ~data._midway | data._midway.all()
    begins, lasts = firsts(data.lengths)[opens], data.lengths.cumsum()[opens] - 1
    start = np.bincount(cell[begins], minlength=count) / len(begins)
    mass, first_values, last_values = (
        discounted_value(chain.T, start, gamma),
        values[cell[begins]],
        values[next_cell[lasts]],
    )
    if log.horizon is not None:
        # lost[t] is the worth of all that comes after t more steps.
        beyond, lost = values, np.empty((log.horizon + 1, count))
        for t in range(log.horizon + 1):
            lost[t], beyond = beyond, gamma * chain @ beyond
        mass = mass - mass @ np.linalg.matrix_power(gamma * chain, log.horizon)
        first_values = first_values - lost[-1, cell[begins]]
        last_values = last_values - lost[log.horizon - data.lengths[opens], next_cell[lasts]]

    weights, value = (mass / visits.clip(min=1))[cell], float(first_values.mean())
    influence = log.by_unit(weights * residuals)
    np.add.at(influence, log.unit[begins], (first_values - value) / len(begins))
    # A cell's residuals sum to 0, which hides one step's worth of its noise: all of it, for a lone step.
    variance = float(residuals.var() * ((mass / visits.clip(min=1)) ** 2).sum())
    # A lone start has no spread, so one more is imagined, at a typical moment.
    variance += float(((values[cell] - values[cell[begins]].mean()) ** 2).mean()) / len(begins) ** 2
    unseen = UNSEEN_OUTCOMES * weights @ weights / weights.sum() * np.abs(np.quantile(residuals, [0, 1]))
    earned = np.add.reduceat(data.reward * gamma**log.age, firsts(data.lengths))[opens]
    surprises = earned + gamma ** data.lengths[opens] * last_values * goes_on[lasts] - first_values
    return Behaviour(Linearised(value, influence, variance, unseen, np.zeros(2)), residuals, surprises)
