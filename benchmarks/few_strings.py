"""`fit_strings` on small samples, beside the same fit told the true number of states."""

import sys
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from common import conclude, header, listed, row

import torchwfa

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from machines import machine

SEEDS, SIZES, TEST_STRINGS = range(3), (1000, 3000, 10_000), 3000
# States, and symbols. One state is pure noise.
SOURCES = [(1, 4), (1, 12), (2, 3), (3, 5), (5, 8)]


@torch.no_grad()
def nats_per_symbol(wfa: torchwfa.WFA, strings: list[list[int]]) -> float:
    return float(wfa.slog(*torchwfa.pad_strings(strings))[1].sum()) / sum(map(len, strings))


def compared(k: int, num_symbols: int, size: int, seed: int) -> tuple[float, int]:
    """The nats a symbol that choosing the size loses on new strings, and the size chosen."""
    truth = machine("hmm", k, num_symbols, 1.0 if k == 1 else 0.7, 0.7, seed)
    strings = torchwfa.sample_strings(truth, size, seed=seed)
    train = strings[: np.searchsorted(np.cumsum(list(map(len, strings))), size) + 1]
    test = torchwfa.sample_strings(truth, TEST_STRINGS, seed=1000 + seed)
    chosen, told = (torchwfa.fit_strings(train, num_symbols, seed, num_states=given) for given in (None, k))
    return nats_per_symbol(told, test) - nats_per_symbol(chosen, test), chosen.num_states


def main() -> None:
    header("True states", "Alphabet", "Symbols", "Nats a symbol lost", "States")
    every = []
    for k, num_symbols in SOURCES:
        for size in SIZES:
            losses, states = zip(*(compared(k, num_symbols, size, seed) for seed in SEEDS), strict=True)
            every += losses
            row(k, num_symbols, f"{size:,}", listed(losses, ".3f"), listed(states))
    conclude({f"mean loss {mean(every):.4f} and largest {max(every):.3f}, at most 0.02": max(every) <= 0.02})


if __name__ == "__main__":
    main()
