"""The scan, forward and backward, against a plain torch loop in the same run."""

import timeit

import torch
from common import conclude, header, row

from torchwfa import WFA

BATCH, TIME = 256, 128


def plain_loop(wfa: WFA, x: torch.Tensor) -> torch.Tensor:
    state, log_scale = wfa.beta.expand(len(x), -1), 0
    for symbols in x.T:
        state = torch.bmm(state[:, None], wfa.B.index_select(0, symbols))[:, 0]
        norm = state.abs().sum(dim=1)
        state, log_scale = state / norm[:, None], log_scale + norm.log()
    return (state @ wfa.tau).abs().log() + log_scale


def fused(wfa: WFA, x: torch.Tensor) -> torch.Tensor:
    return wfa.slog(x)[1]


def milliseconds(log_abs, wfa: WFA, x: torch.Tensor) -> float:
    def step() -> None:
        wfa.zero_grad()
        log_abs(wfa, x).sum().backward()

    return 1000 * min(timeit.repeat(step, number=1, repeat=9))


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    header("States", "Plain loop, ms", "`wfa.slog`, ms", "Ratio")
    ratios = {}
    for states in (8, 16, 32, 64):
        wfa = WFA(32 if states <= 32 else 100, states)
        x = torch.randint(wfa.num_symbols, (BATCH, TIME))
        difference = (fused(wfa, x) - plain_loop(wfa, x)).abs().median()
        assert difference < 1e-2, f"the two disagree by {difference}"
        plain, ours = milliseconds(plain_loop, wfa, x), milliseconds(fused, wfa, x)
        ratios[states] = plain / ours
        row(states, f"{plain:.1f}", f"{ours:.1f}", f"{ratios[states]:.1f}")
    conclude({f"4 times the plain loop at {states} states": ratios[states] >= 4 for states in (16, 64)})


if __name__ == "__main__":
    main()
