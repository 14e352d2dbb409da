"""The scan, forward and backward, against a plain torch loop in the same run.

python benchmarks/scan.py
"""

import timeit

import torch

from torchwfa import WFA

BATCH, TIME = 256, 128
TARGET = {16: 4, 64: 4}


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
    print("| States | Plain loop, ms | `wfa.slog`, ms | Ratio |\n|---|---|---|---|")
    missed = []
    for states in (8, 16, 32, 64):
        wfa = WFA(32 if states <= 32 else 100, states)
        x = torch.randint(wfa.num_symbols, (BATCH, TIME))
        difference = (fused(wfa, x) - plain_loop(wfa, x)).abs().median()
        assert difference < 1e-2, f"the two disagree by {difference}"
        plain, ours = milliseconds(plain_loop, wfa, x), milliseconds(fused, wfa, x)
        print(f"| {states} | {plain:.1f} | {ours:.1f} | {plain / ours:.1f} |")
        if plain / ours < TARGET.get(states, 0):
            missed.append(states)
    if missed:
        raise SystemExit(f"Target missed at {missed} states")


if __name__ == "__main__":
    main()
