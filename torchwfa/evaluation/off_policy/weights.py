"""Weights on the logged steps that match a policy's occupancy: a Riesz regression (Chernozhukov et al., 2022)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve

from torchwfa.evaluation.off_policy.steps import Steps

_MOST_INDICATORS = 1000


class _Regression(NamedTuple):
    """One action's."""

    rows: NDArray
    columns: NDArray
    """Of the indicators."""
    beliefs: NDArray
    indicators: sparse.csr_array
    """These two are the rows' features, over their variances."""
    ridge: NDArray
    factor: tuple[NDArray, bool]


class Balancing:
    """The least noisy weights that balance the beliefs, their cells and the last readings, for each action.

    Cells and readings are random effects. They are balanced as far as the residuals show that they matter, so
    the weights are a model's where that fits, and a table's where it does not.
    """

    def __init__(
        self, steps: Steps, cell: NDArray, num_cells: int, residuals: NDArray, variance: NDArray
    ) -> None:
        """cell, residuals, variance: [steps]."""
        self._sizes, self._count = [num_cells, *steps.model.names.sizes], len(cell)
        self._scale, contexts = float(variance.mean()) or 1.0, np.column_stack([cell, steps.before])
        precision = 1 / (variance / self._scale).clip(min=1e-9)
        self._regressions, indicators = [], one_hot(contexts, self._sizes)
        standard = residuals * np.sqrt(precision / self._scale)
        ridges = [_ridge(standard, steps.action, column) for column in contexts.T]
        for action in range(len(steps.model.transitions)):
            rows = np.flatnonzero(steps.action == action)
            uses, beliefs = (
                indicators[rows].sum(axis=0),
                steps.belief.reshape(len(cell), -1)[rows].astype(float),
            )
            columns = np.argsort(-uses, kind="stable")[: min(_MOST_INDICATORS, np.count_nonzero(uses))]
            used = indicators[rows][:, columns]
            weighted = beliefs * precision[rows, None], used * precision[rows, None]
            cross = weighted[1].T @ beliefs
            gram = np.block([[weighted[0].T @ beliefs, cross.T], [cross, (weighted[1].T @ used).toarray()]])
            typical = 1 / np.mean(1 / precision[rows]) if len(rows) else 1.0
            ridge = typical * np.append(np.ones(beliefs.shape[1]), np.repeat(ridges, self._sizes))
            gram[np.diag_indices(len(gram))] += np.append(
                ridge[: beliefs.shape[1]], ridge[beliefs.shape[1] + columns]
            )
            self._regressions.append(_Regression(rows, columns, *weighted, ridge, cho_factor(gram)))

    def weights(self, steps: Steps, cell: NDArray, mass: NDArray) -> tuple[NDArray, float]:
        """From a policy's steps, their cells and masses: weights [logged steps], and the variance of the rest."""
        weights, variance = np.zeros(self._count), 0.0
        by_action = sparse.csr_array(
            (mass, (steps.action, np.arange(len(mass)))), (len(self._regressions), len(mass))
        )
        beliefs = by_action @ steps.belief.reshape(len(mass), -1)
        indicators = (by_action @ one_hot(np.column_stack([cell, steps.before]), self._sizes)).toarray()
        for fitted, target in zip(self._regressions, np.hstack([beliefs, indicators]), strict=True):
            width, coefficients = beliefs.shape[1], target / fitted.ridge
            kept = np.append(np.arange(width), width + fitted.columns)
            coefficients[kept] = solved = cho_solve(fitted.factor, target[kept])
            weights[fitted.rows] = fitted.beliefs @ solved[:width] + fitted.indicators @ solved[width:]
            variance += self._scale * fitted.ridge @ coefficients**2
        return weights, variance


def one_hot(contexts: NDArray, sizes: Sequence[int]) -> sparse.csr_array:
    """Indices [n, contexts], with −1 for none → [n, Σ sizes]."""
    rows, kinds = (contexts >= 0).nonzero()
    columns = contexts[rows, kinds] + np.cumsum([0, *sizes])[kinds]
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), (len(contexts), sum(sizes)))


def _ridge(standard: NDArray, action: NDArray, context: NDArray) -> float:
    """The noise's variance over that of the effects of (action, context), by DerSimonian and Laird's moments.

    The effects' variance is taken one standard error high, so that they are never ruled out.
    """
    group = np.unique(action * (context.max() + 2) + context, return_inverse=True)[1]
    sizes = np.bincount(group)
    excess = (np.bincount(group, standard) ** 2 / sizes).sum() - len(sizes)
    return float(max(1, len(group) / (max(0, excess) + np.sqrt(2 * len(sizes)))))
