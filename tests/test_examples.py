"""Every file in examples/ runs, and prints what it should."""

import re
import runpy
from pathlib import Path

import pytest

# The worked examples, and the runners, have tests of their own.
EXAMPLES = [
    path
    for path in sorted(Path(__file__).parents[1].glob("examples/*.py"))
    if path.stem not in ("pumps", "bearings", "runners")
]

# The range of the number that follows each label. An example that is not listed must assert for itself.
EXPECTED = {
    "distil_lstm": {"WFA weights": (24, 24), "Agreement on longer strings": (99, 100)},
    # The smallest deterministic automaton for the numerals has 19 states. 2,000 draws miss 61% of the 4,000.
    "language_model": {"States": (15, 30), "Well formed": (96, 100), "New": (53, 68)},
}


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, capsys, tmp_path, monkeypatch):
    assert path.stem in EXPECTED or re.search(r"^\s*assert ", path.read_text(encoding="utf-8"), re.MULTILINE)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
    printed = dict(re.findall(r"^(.+): ([\d.]+)%?$", capsys.readouterr().out, re.MULTILINE))
    for label, (low, high) in EXPECTED.get(path.stem, {}).items():
        assert low <= float(printed[label]) <= high, label
