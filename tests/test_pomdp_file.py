import csv
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchwfa

CASES = Path(__file__).parent / "data" / "pomdp-cases"
with (CASES / "expected.tsv").open() as file:
    EXPECTED = list(csv.DictReader(file, delimiter="\t"))

TIGER = """\
discount: 0.95  # a comment
values: reward
states: tiger-left tiger-right
actions: listen open-left open-right
observations: tiger-left tiger-right
T: * uniform
T: listen identity
O: * uniform
O: listen
0.85 0.15
0.15 0.85
R: * : * : * : * 10
R: listen : * : * : * -1
R: open-left : tiger-left : * : * -100
R: open-right : tiger-right : * : * -100
"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("pomdp") / "model.pomdp"

    def read(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return torchwfa.read_pomdp(path)

    return read


@pytest.mark.parametrize(
    "case", [row for row in EXPECTED if row["optimal_value"]], ids=lambda row: row["name"]
)
def test_optimal_values(case):
    agent = torchwfa.solve(torchwfa.read_pomdp(CASES / f"{case['name']}.pomdp"))
    assert agent.value(agent.reset(1)).item() == pytest.approx(float(case["optimal_value"]), rel=1e-5)


@pytest.mark.parametrize("case", [row for row in EXPECTED if row["refusal"]], ids=lambda row: row["name"])
def test_refusals(case):
    path, cause = CASES / f"{case['name']}.pomdp", case["refusal"]
    if cause.startswith("reads;"):
        pomdp = torchwfa.read_pomdp(path)
        with pytest.raises(ValueError, match="needs a discount below 1"):
            torchwfa.solve(pomdp)
    else:
        with pytest.raises(ValueError, match=re.escape(cause)):
            torchwfa.read_pomdp(path)


@pytest.mark.parametrize(
    "text",
    [
        TIGER,
        "\ufeff" + TIGER.replace("\n", "\r\n"),
        TIGER.replace("\n", "\r"),
        TIGER.replace("# a comment", "").replace("\n", "\t"),
        TIGER.replace(" : ", ":").replace("* -", "* : -"),
        TIGER.replace("R: open-left : tiger-left", "R: 1 : 0"),
        TIGER.replace("T: * uniform", "start exclude:\nT: * : * reset"),
        TIGER.replace("T: listen identity", "T: listen : * : * 0\nT: listen : 0 : 0 1\nT: listen : 1\n0 1"),
        TIGER.replace("R: listen : * : * : * -1", "R: listen : *\n-1 -1\n-1 -1"),
        TIGER.replace("reward", "cost")
        .replace("* 10\n", "* -10\n")
        .replace("* -100", "* 100")
        .replace("-1\n", "1\n"),
    ],
    ids=["plain", "windows", "cr", "one-line", "colons", "indices", "reset", "entries", "matrix", "costs"],
)
def test_every_spelling_gives_the_built_in_tiger(read, text):
    ours, tiger = read(text), torchwfa.tiger()
    assert (ours.actions, ours.observations, ours.discount) == (tiger.actions, tiger.observations, 0.95)
    for table in ("start", "T", "O", "R"):
        assert getattr(ours, table) == pytest.approx(getattr(tiger, table))


index = st.sampled_from(["*", "0", "1"])


@given(st.lists(st.tuples(index, index, index, index, st.integers(-9, 9)), max_size=8))
def test_later_rewards_replace_earlier_ones_as_in_a_dense_table(read, entries):
    dense = np.zeros((2, 2, 2, 2))
    text = "states: 2 actions: 2 observations: 2 T: * .3 .7 .6 .4 O: * .1 .9 .8 .2\n"
    for *where, reward in entries:
        dense[tuple(slice(None) if word == "*" else int(word) for word in where)] = reward
        text += f"R: {' : '.join(where)} {reward}\n"
    pomdp = read(text)
    assert pomdp.R == pytest.approx(np.einsum("sat,tao,asto->sa", pomdp.T, pomdp.O, dense))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.85 0.15", "0.85 0.25", "sums to 1.1, not 1; it was last set on line 9"),
        ("0.85 0.15", "1.15 -0.15", "-0.15 is negative on line 10"),
        ("0.85 0.15", "0,85 0,15", "line 10; write decimals with a point"),
        ("0.15 0.85\n", "0.15\n", "expected number 4 of 4 in the O matrix"),
        ("* -1\n", "* nan\n", "found 'nan' on line 13"),
        ("T: * uniform\n", "", "action open-left and state tiger-left sums to 0"),
        ("0.95", "1.5", "discount is 1.5 on line 1"),
        ("values: reward", "values: money", "reward or cost"),
        ("actions: listen open-left open-right\n", "", "expected 'actions:'"),
        ("states: tiger-left tiger-right", "states: 90000", "past the limit"),
        ("states: tiger-left tiger-right", "states: a a", "both named 'a'"),
        ("O: * uniform", "start: uniform", "start is out of place on line 8"),
        (TIGER, "", "expected 'states:'"),
    ],
)
def test_faults_name_their_cause(read, old, new, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(TIGER.replace(old, new))


def test_another_encoding_is_named(read):
    with pytest.raises(ValueError, match="not UTF-8"):
        read(TIGER, "utf-16")


@given(st.integers(0, len(TIGER)), st.integers(0, 12), st.text("01*:.-e# \nTOR", max_size=4))
def test_a_mangled_file_reads_or_names_a_line(read, at, cut, inserted):
    try:
        outcome = read(TIGER[:at] + inserted + TIGER[at + cut :]).T.sum(axis=2) == pytest.approx(1)
    except ValueError as error:
        outcome = "on line" in str(error)
    assert outcome
