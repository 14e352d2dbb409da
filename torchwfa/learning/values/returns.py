"""The targets of temporal-difference learning."""

from numpy.typing import NDArray


def lambda_returns(
    reward: NDArray, discount: NDArray, best: NDArray, taken: NDArray, trace: NDArray
) -> NDArray:
    """Gₜ = rₜ + γₜ(vₜ₊₁ + λₜ₊₁(Gₜ₊₁ − qₜ₊₁)), as in Q*(λ) (Harutyunyan et al., 2016).

    v is the value of the best action, and q that of the one taken, so what exploring cost cancels.
    Each is [batch, time + 1], and G is [batch, time].
    """
    returns = taken.T.copy()
    carried = (discount[:, :-1] * trace[:, 1:]).T
    own = (reward[:, :-1] + discount[:, :-1] * (best - trace * taken)[:, 1:]).T
    for t in reversed(range(len(own))):
        returns[t] = own[t] + carried[t] * returns[t + 1]
    return returns[:-1].T
