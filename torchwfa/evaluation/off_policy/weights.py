"""Weights that carry the log to a policy's occupancy: a Riesz regression (Chernozhukov et al., 2022)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve

from torchwfa.evaluation.off_policy.steps import Steps

_MOST_INDICATORS = 1000


class Balancing:
    """The least noisy weights that balance the beliefs, their cells and the last readings, for each action.

    Cells and readings are random effects. They are balanced as far as the residuals show that they matter, so
    the weights are a model's where that fits, and a table's where it does not.
    """

    def __init__(
        self, steps: Steps, cell: NDArray, num_cells: int, residuals: NDArray, variance: NDArray
    ) -> None:
        """cell, residuals, variance: [steps]."""
        self._sizes, contexts = [num_cells, *steps.model.names.sizes], np.column_stack([cell, steps.before])
        self._action, self._scale = steps.action, float(variance.mean()) or 1.0
        variance = (variance / self._scale).clip(min=1e-9)
        standard = residuals / np.sqrt(variance * self._scale)
        ridge = np.repeat([_ridge(standard, steps.action, column) for column in contexts.T], self._sizes)
        beliefs, indicators = steps.belief.reshape(len(cell), -1), one_hot(contexts, self._sizes)
        rows = (np.flatnonzero(steps.action == action) for action in range(len(steps.model.transitions)))
        self._regressions = [Regression(beliefs[at], indicators[at], variance[at], ridge) for at in rows]

    def weights(self, steps: Steps, cell: NDArray, mass: NDArray) -> tuple[NDArray, float]:
        """From a policy's steps, cells and masses: weights [logged steps], and the variance of the rest."""
        by_action = steps.by_action(mass).tocsr()
        indicators = by_action @ one_hot(np.column_stack([cell, steps.before]), self._sizes)
        targets = np.hstack([by_action @ steps.belief.reshape(len(mass), -1), indicators.toarray()])
        weights, variance = np.zeros(len(self._action)), 0.0
        for action, (regression, target) in enumerate(zip(self._regressions, targets, strict=True)):
            weights[self._action == action], unbalanced = regression.weights(target)
            variance += self._scale * unbalanced
        return weights, variance


class Regression:
    """Weighted ridge regression on beliefs [n, width] and indicators [n, columns]."""

    def __init__(
        self, beliefs: NDArray, indicators: sparse.csr_array, variance: NDArray, ridge: NDArray
    ) -> None:
        """variance: [n]. ridge: [columns], in typical steps; that of a belief is one step."""
        width, uses = beliefs.shape[1], indicators.sum(axis=0)
        columns = np.argsort(-uses, kind="stable")[: min(_MOST_INDICATORS, np.count_nonzero(uses))]
        self._kept, indicators = np.append(np.arange(width), width + columns), indicators[:, columns]
        self._ridge = np.append(np.ones(width), ridge) / (variance.mean() if len(variance) else 1)
        self._beliefs, self._indicators = beliefs / variance[:, None], indicators * (1 / variance[:, None])
        cross, corner = self._indicators.T @ beliefs, (self._indicators.T @ indicators).toarray()
        gram = np.block([[self._beliefs.T @ beliefs, cross.T], [cross, corner]])
        self._factor = cho_factor(gram + np.diag(self._ridge[self._kept]))

    def weights(self, target: NDArray) -> tuple[NDArray, float]:
        """Those [n] whose sums of the features come nearest a target; and the prior variance of the miss."""
        width, coefficients = self._beliefs.shape[1], target / self._ridge
        coefficients[self._kept] = solved = cho_solve(self._factor, target[self._kept])
        weights = self._beliefs @ solved[:width] + self._indicators @ solved[width:]
        return weights, self._ridge @ coefficients**2


def one_hot(contexts: NDArray, sizes: Sequence[int]) -> sparse.csr_array:
    """Indices [n, contexts], with −1 for none → [n, Σ sizes]."""
    known = contexts >= 0
    columns, stops = (
        (contexts + np.cumsum([0, *sizes[:-1]]))[known],
        known.cumsum()[len(sizes) - 1 :: len(sizes)],
    )
    return sparse.csr_array(
        (np.ones(len(columns)), columns, np.append(0, stops)), (len(contexts), sum(sizes))
    )


def _ridge(standard: NDArray, action: NDArray, context: NDArray) -> float:
    """The noise's variance over that of the effects of (action, context), by DerSimonian and Laird's moments.

    The effects' variance is taken one standard error high, so that they are never ruled out.
    """
    group = action * (context.max() + 2) + context + 1
    sizes, sums = np.bincount(group), np.bincount(group, standard)
    sizes, sums = sizes[sizes > 0], sums[sizes > 0]
    excess = (sums**2 / sizes).sum() - len(sizes)
    return float(max(1, len(group) / (max(0, excess) + np.sqrt(2 * len(sizes)))))
