"""The last state of a scan, with an exponent of its own for each entry, so that nothing underflows. Slow."""

import math

import numpy as np
from numpy.typing import NDArray

from torchwfa.kernels.jit import helper, kernel


@kernel(allocates=True)
def last_state(beta: NDArray, B: NDArray, x: NDArray, lengths: NDArray) -> tuple[NDArray, NDArray]:
    """float64 beta [batch, k] and B [symbols, k, k] → βᵀB_x = factors · exp(log_scales), each [batch, k]."""
    factors, log_scales = np.empty_like(beta), np.empty_like(beta)
    k = beta.shape[1]
    state, moved = np.empty(k), np.empty(k)
    powers, moved_powers = np.empty(k, np.int64), np.empty(k, np.int64)
    for b in range(len(beta)):
        for i in range(k):
            state[i], powers[i] = math.frexp(beta[b, i])
        for t in range(lengths[b]):
            moved[:], moved_powers[:] = 0, 0
            for i in range(k):
                if state[i] == 0:
                    continue
                for j in range(k):
                    if B[x[b, t], i, j] != 0:
                        term, power = math.frexp(B[x[b, t], i, j])
                        moved[j], moved_powers[j] = _sum(
                            moved[j], moved_powers[j], term * state[i], power + powers[i]
                        )
            for j in range(k):
                state[j], power = math.frexp(moved[j])
                powers[j] = power + moved_powers[j]
        factors[b], log_scales[b] = state, powers * math.log(2)
    return factors, log_scales


@helper()
def _sum(first: float, first_power: int, second: float, second_power: int) -> tuple[float, int]:
    """first · 2^first_power + second · 2^second_power, in the same form."""
    if first == 0 or second_power > first_power:
        return second + math.ldexp(first, first_power - second_power), second_power
    return first + math.ldexp(second, second_power - first_power), first_power
