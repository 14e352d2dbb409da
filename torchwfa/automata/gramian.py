"""The Gramian P = Σ_x (start · B_x)ᵀ (start · B_x), which solves P = startᵀ start + Σ_σ B_σᵀ P B_σ."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchwfa.automata.weights import Weights
from torchwfa.functional import DivergenceError

_RESOLVED = 1e-8
"""One solve is trusted for the eigenvalues down to this share of the largest."""
_PRECISION = 1e-15
_KRYLOV_CELLS = 2**25
_RESTARTS = 20
_WARM_UP_WORK = 2 * 10**10

_DIVERGES = (
    "the sum of squares over all strings diverges, or is too near to diverging to compute. Pass a gamma "
    "below 1, or a lower one, to weight each string's square by gamma to the power of its length"
)


def gramian_root(weights: Weights) -> Tensor:
    """L [k, k] with LᵀL = P, so that ‖Lv‖² = Σ_x (start · B_x · v)². Needs ρ(Σ_σ B_σ ⊗ B_σ) < 1.

    The root of a computed P has only half its digits, and where two automata nearly cancel, the other half is
    the answer. So P is solved for again in coordinates that whiten it, which magnifies what was too small.
    """
    if not weights.num_states:
        return weights.B.new_zeros(0, 0)
    scales = _sizes(weights)
    weights = weights.in_units(scales)
    root, step = scales.diag(), _contracting_coordinates(weights.B)
    for _ in range(3):
        start, B = (torch.linalg.solve_triangular(step, part, upper=True, left=False) for part in weights[:2])
        weights, root = weights._replace(start=start, B=step @ B), step @ root
        P, residual = _solve(weights.B, start.T @ start)
        values, vectors = torch.linalg.eigh(P)
        if not residual <= 1e-10 * values[-1]:
            raise DivergenceError(_DIVERGES)
        floor = _RESOLVED * values[-1]
        if values[0] >= floor * 1e4:
            break
        step = torch.linalg.qr((values.clamp(min=0) + floor).sqrt()[:, None] * vectors.T, mode="r").R
    return values.clamp(min=0).sqrt()[:, None] * vectors.T @ root


def _sizes(weights: Weights) -> Tensor:
    """[k] powers of 2, roughly √diag(P). They can span more orders of magnitude than a solver resolves.

    The heaviest single path gives a first guess, and the series corrects it while it is still growing fast.
    """
    sizes = weights.scales(least_growth=1)
    start = weights.start / sizes
    term = start.T @ start
    for length in range(
        1, max(len(sizes), min(50_000, _WARM_UP_WORK // (weights.B.numel() * len(sizes)))) + 1
    ):
        term = _advance(weights.in_units(sizes).B, term)
        gain = term.diagonal().clamp(min=0)
        growth = (1 + gain).sqrt()
        sizes, term = sizes * growth, term / growth.outer(growth)
        if not sizes.max() < 1e300:
            raise DivergenceError(_DIVERGES)
        if length >= 12 and length * gain.max() < 4:
            break
    return sizes.log2().round().exp2()


def _advance(B: Tensor, X: Tensor) -> Tensor:
    """Σ_σ B_σᵀ X B_σ, for a symmetric X [k, k]."""
    moved = B.flatten(0, 1).T @ (X @ B).flatten(0, 1)
    return (moved + moved.T) / 2


def _contracting_coordinates(B: Tensor) -> Tensor:
    """Triangular T [k, k] with Σ_σ C_σᵀ C_σ ≺ I for C = T B T⁻¹: a proof that the series converges."""
    X, residual = _solve(B, torch.eye(B.shape[1], dtype=B.dtype))
    T, failed = torch.linalg.cholesky_ex(X, upper=True)
    if failed or not residual < 0.5 or X.norm() > 1e14:
        raise DivergenceError(_DIVERGES)
    return T


def _solve(B: Tensor, C: Tensor) -> tuple[Tensor, float]:
    """X [k, k] with X = C + Σ_σ B_σᵀ X B_σ, and the norm of the difference between the two sides."""

    def apply(X: Tensor) -> Tensor:
        return X - _advance(B, X)

    X = _sum_by_doubling(B[0], C) if len(B) == 1 else C
    residual = float((C - apply(X)).norm())
    for _ in range(_RESTARTS):
        if not 10 * _PRECISION * X.norm() < residual < math.inf:
            break
        X = X + _gmres(apply, C - apply(X), _PRECISION * float(X.norm()))
        before, residual = residual, float((C - apply(X)).norm())
        if residual > before / 2:
            break
    return X, residual


def _sum_by_doubling(A: Tensor, X: Tensor) -> Tensor:
    """Σ_n (Aⁿ)ᵀ X Aⁿ. With one symbol the eigenvalues may line the unit circle, where GMRES is slowest."""
    for _ in range(60):
        X, A = X + A.T @ X @ A, A @ A
        if not A.norm() > _PRECISION:
            break
    return X


def _gmres(apply: Callable[[Tensor], Tensor], target: Tensor, tolerance: float) -> Tensor:
    """One cycle of GMRES towards apply(X) = target, for symmetric matrices [k, k].

    scipy's is a little slower on most automata, and tens of times as slow on one that nearly diverges.
    """
    k, norm = len(target), float(target.norm())
    most = min(k * (k + 1) // 2, 1000, max(20, _KRYLOV_CELLS // k**2))
    basis, H = target.new_empty(most + 1, k * k), target.new_zeros(most + 1, most)
    # null · H = 0, so the least residual within the basis is norm / ‖null‖.
    null = target.new_ones(most + 1)
    basis[0] = target.flatten() / norm
    for n in range(1, most + 1):
        new = apply(basis[n - 1].view(k, k)).flatten()
        for _ in range(2):
            overlaps = basis[:n] @ new
            new = new - overlaps @ basis[:n]
            H[:n, n - 1] += overlaps
        H[n, n - 1] = length = new.norm()
        basis[n], null[n] = new / length, -(null[:n] @ H[:n, n - 1]) / length
        if not (length > _PRECISION and norm > tolerance * null[: n + 1].norm()):
            break
    Q, R = torch.linalg.qr(H[: n + 1, :n])
    return (torch.linalg.solve_triangular(R, norm * Q[:1].T, upper=True).T @ basis[:n]).view(k, k)
