"""The scan, state ← normalise(state · B[x_t]), behind one function."""

import torch
from torch import Tensor

from torchwfa.kernels import reference
from torchwfa.kernels.reference import Gains


def scan(
    beta: Tensor,
    B: Tensor,
    x: Tensor,
    lengths: Tensor | None,
    *,
    every_step: bool,
    gains: Gains | None = None,
) -> tuple[Tensor, Tensor]:
    """Run β [k] or [batch, k] through B [symbols, k, k] along the strings x [batch, time].

    Returns the states at L1 norm 1 and their float64 log scales: [batch, time + 1, k] and
    [batch, time + 1] for `every_step`, else the last ones, [batch, k] and [batch].
    A state that reaches zero stays zero, and its log scale stays where it was.
    """
    _check_weights(beta, B)
    x, lengths = _checked_strings(x, lengths, B)
    if beta.ndim == 2 and len(beta) != len(x):
        raise ValueError(f"beta has {len(beta)} rows, but x has {len(x)} strings")
    if gains is not None and not (gains.rows.shape == x.shape and _all_below(gains.rows, len(gains.log))):
        raise ValueError("the rows of the gains do not fit x")
    beta = beta.expand(len(x), -1)
    if B.is_cpu and B.dtype in (torch.float32, torch.float64):
        from torchwfa.kernels import fused  # numba is slow to import

        states, log_scale = fused.scan(beta, B, x, lengths, every_step, gains)
    else:
        states, log_scale = reference.scan(beta, B, x, lengths, every_step, gains)
    if not (log_scale[:, -1] if every_step else log_scale).isfinite().all():
        raise ValueError("beta or B holds NaN or infinity, or weights so large that one step overflows")
    return states, log_scale


def check_matrices(B: Tensor) -> None:
    if B.ndim != 3 or B.shape[1] != B.shape[2] or B.numel() == 0:
        raise ValueError(f"B must have shape [symbols, k, k], none of them 0; got {list(B.shape)}")
    if not B.is_floating_point():
        raise ValueError(f"B must hold floating-point numbers; got {B.dtype}")


def check_matches(name: str, weight: Tensor, B: Tensor) -> None:
    if weight.dtype != B.dtype or weight.device != B.device:
        raise ValueError(
            f"{name} is {weight.dtype} on {weight.device}, but B is {B.dtype} on {B.device}; "
            "convert one with .to()"
        )


def _check_weights(beta: Tensor, B: Tensor) -> None:
    check_matrices(B)
    if beta.ndim not in (1, 2) or beta.shape[-1] != B.shape[1]:
        raise ValueError(f"beta must have shape [k] or [batch, k], k = {B.shape[1]}; got {list(beta.shape)}")
    check_matches("beta", beta, B)


def as_indices(name: str, values: Tensor, device: torch.device) -> Tensor:
    """Integers as an int64 tensor on the device; anything else is refused, not rounded."""
    values = torch.as_tensor(values)
    if values.numel() and (values.is_floating_point() or values.is_complex() or values.dtype == torch.bool):
        raise ValueError(f"{name} must hold integers; got {values.dtype}")
    return values.to(device, torch.int64)


def checked_lengths(lengths: Tensor | None, x: Tensor) -> Tensor:
    """The length [batch] of each string of x [batch, time, ...]; by default, the whole."""
    batch, time = x.shape[:2]
    if lengths is None:
        return x.new_full((batch,), time)
    lengths = as_indices("lengths", lengths, x.device)
    if lengths.shape != (batch,):
        raise ValueError(f"lengths must have shape [{batch}], one per string; got {list(lengths.shape)}")
    if not _all_below(lengths, time + 1):
        raise ValueError(f"lengths must lie between 0 and {time}, the width of x")
    return lengths


def _checked_strings(x: Tensor, lengths: Tensor | None, B: Tensor) -> tuple[Tensor, Tensor]:
    x = as_indices("x", x, B.device)
    if x.ndim != 2:
        raise ValueError(f"x must have shape [batch, time]; got {list(x.shape)}")
    lengths, time = checked_lengths(lengths, x), x.shape[1]
    if not _all_below(x, len(B)):
        # Padding may hold anything.
        wrong = ((x < 0) | (x >= len(B))) & (torch.arange(time, device=x.device) < lengths[:, None])
        if wrong.any():
            row, t = wrong.nonzero()[0].tolist()
            raise ValueError(
                f"symbol {int(x[row, t])} at x[{row}, {t}] is out of range: symbols run from 0 to "
                f"{len(B) - 1}. If it is padding, pass lengths"
            )
    return x, lengths


def _all_below(values: Tensor, stop: int) -> bool:
    if values.numel() == 0:
        return True
    low, high = torch.aminmax(values)
    return int(low) >= 0 and int(high) < stop
