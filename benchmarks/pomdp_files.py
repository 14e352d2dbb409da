"""Read every public .pomdp file, and check the uniform policy's value against the reference."""

import math
import time

from common import conclude, header, parser, references, row

import torchwfa

BROKEN = {"ejs7"}


def main() -> None:
    folder, read = parser(__doc__).parse_args().folder, torchwfa.read_pomdp
    header("File", "Seconds", "Read as", "Uniform policy", "Reference")
    refused, wrong = set(), set()
    for reference in references(folder):
        name, began = reference["name"], time.perf_counter()
        try:
            pomdp = read(folder / f"{name}.pomdp")
        except ValueError as error:
            refused.add(name)
            row(name, "", error, "", "")
            continue
        seconds, value = time.perf_counter() - began, ""
        if reference["random"]:
            random = torchwfa.evaluate(torchwfa.solve(pomdp, planner="greedy"), pomdp, episodes=2).random
            value = f"{random:.4f}"
            if not math.isclose(random, float(reference["random"]), rel_tol=1e-3, abs_tol=1e-3):
                wrong.add(name)
        row(name, f"{seconds:.2f}", pomdp, value, reference["random"])
    conclude({"only the broken file is refused": refused == BROKEN, "every value agrees": not wrong})


if __name__ == "__main__":
    main()
