"""What `kernels.direct` does before and after the scan. Each runs on one worker, for any number of states."""

import math

from torchwfa.kernels.native.language import (
    DOUBLE,
    Array,
    Value,
    Variable,
    as_value,
    loop,
    when,
    where,
)


def out_of_range(
    _: Value, __: Value, batch: Value, time: Value, symbols: Value, x: Array, lengths: Array
) -> Value:
    """Whether any length, or any symbol within one, is. x holds int64."""
    signs = Variable(0)
    for b in loop(0, batch):
        signs.set(signs | lengths[b] | (time - lengths[b]))
        with when(signs >= 0):
            for t in loop(0, lengths[b]):
                signs.set(signs | x[b, t] | (symbols - 1 - x[b, t]))
    return signs < 0


def forward(
    _: Value, __: Value, batch: Value, k: Value, last: Array, tau: Array, scaled: Array, log_scale: Array,
    sign: Array, log_abs: Array, *, tiny: float,
) -> Value:  # fmt: skip
    """From scaled = last · τ, and its log scale. Returns whether it met NaN, infinity or underflow."""
    faults = Variable(0)
    for b in loop(0, batch):
        factor = scaled[b].to(DOUBLE)
        faults.set(faults + ~(abs(factor + log_scale[b]) < math.inf))
        with when(abs(factor) < tiny):
            for j in loop(0, k):
                term = (last[b, j] * tau[j]).to(DOUBLE)
                faults.set(faults + ((last[b, j] != 0) & (tau[j] != 0) & (abs(term) < tiny)))
        sign[b] = where(factor > 0, 1, where(factor < 0, -1, as_value(0, DOUBLE)))
        log_abs[b] = abs(factor).log() + log_scale[b]
    return faults > 0


def backward(
    _: Value, __: Value, batch: Value, k: Value, scaled: Array, last: Array, tau: Array, grad: Array,
    grad_last: Array, grad_log_scale: Array, grad_tau: Array,
) -> None:  # fmt: skip
    """grad_last is [batch, 1, k] and grad_log_scale [batch, 1]; grad_tau is float64, and starts at 0."""
    for b in loop(0, batch):
        zero, incoming = scaled[b] == 0, grad[b].to(DOUBLE)
        grad_log_scale[b, 0], share = where(zero, 0, incoming), where(zero, 0, incoming / scaled[b])
        for j in loop(0, k):
            grad_last[b, 0, j] = share * tau[j]
            grad_tau[j] += share * last[b, j]
