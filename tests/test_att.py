"""AT&T text: by hand, in round trips, and against OpenFst's own tools where they are installed."""

import functools
import math
import shutil
import subprocess

import pytest
import torch
from small_automata import automaton, random_automaton, values

from torchwfa import WFA
from torchwfa.algebra import multiply
from torchwfa.formats.att import read_att, write_att

needs_openfst = pytest.mark.skipif(not shutil.which("fstcompile"), reason="needs OpenFst (libfst-tools)")
COMPILE = ["fstcompile", "--acceptor", "--arc_type=log64"]
NAMES = ["#", "é\\\"'", "0"]


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "wfa.txt"


def read(path, text, **options):
    path.write_bytes(text.encode())
    return read_att(path, **options)


def positive(symbols=3, states=3):
    return automaton(torch.rand(states), torch.rand(symbols, states, states) / 8, torch.rand(states))


def pipe(*commands, text=""):
    data = text.encode()
    for command in commands:
        data = subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True, timeout=60).stdout
    return data.decode()


def test_the_text_of_a_small_automaton(path, tmp_path):
    wfa = automaton([0, 1], [[[0, 0], [0.5, 0]], [[1, 0], [0, 0]]], [0.25, 0])
    write_att(wfa, path, symbols=["a", "b"], symbol_table="wfa.syms")
    assert path.read_text() == f"1\tInfinity\n0\t0\tb\t0.0\n0\t{math.log(4)}\n1\t0\ta\t{math.log(2)}\n"
    assert (tmp_path / "wfa.syms").read_text() == "<eps>\t0\na\t1\nb\t2\n"

    write_att(automaton([-2], [[[-0.5]]], [3]), path, semiring="real")
    assert path.read_text() == "1\t0\t0\t-2.0\n0\t0\t1\t-0.5\n0\t3.0\n"


@pytest.mark.parametrize(
    ("make", "semiring"),
    [
        (positive, "log"),
        (lambda: random_automaton(3, 4), "real"),
        (lambda: automaton([1e-300, 1e300], [[[0, 1e-200], [0, 1]]], [0, 1e-300]), "log"),
        (
            lambda: automaton(
                [0, 1, 0], torch.rand(2, 3, 3) * torch.tensor([1, 0])[:, None, None], [0, 0, 1]
            ),
            "log",
        ),
        (lambda: automaton([0, 0], torch.zeros(2, 2, 2), [0, 0]), "log"),
        (lambda: automaton([0, 0], torch.ones(2, 2, 2), [1, 1]), "real"),
    ],
    ids=["positive", "signed", "extreme", "unused symbol", "zero", "no start"],
)
def test_a_round_trip_keeps_every_weight(path, make, semiring):
    wfa = make()
    write_att(wfa, path, semiring=semiring)
    precision = 1e-13 if semiring == "log" else 0
    torch.testing.assert_close(
        read_att(path, semiring=semiring).state_dict(), wfa.state_dict(), rtol=precision, atol=0
    )


def test_a_round_trip_by_name(path):
    wfa = positive()
    write_att(wfa, path, symbols=NAMES, symbol_table="wfa.syms")
    torch.testing.assert_close(read_att(path, symbol_table="wfa.syms").B, wfa.B)
    torch.testing.assert_close(read_att(path, symbols=NAMES[::-1]).B, wfa.B.flip(0))


def test_missing_weights_parallel_arcs_and_gaps_in_the_numbers(path):
    wfa = read(path, "900000000000 7 2\n900000000000 7 2 0.5\n7 9\n7\n", semiring="real", num_symbols=3)
    assert (wfa.num_states, wfa.num_symbols) == (2, 3)
    assert values(wfa, 1).tolist() == [0, 0, 1.5, 0]


def test_epsilon_cycles_are_summed(path):
    wfa = read(path, "0 1 0 0.5\n1 0 0 -0.5\n1 0 1 3\n1 2\n", semiring="real")
    across = 0.5 / (1 + 0.25)
    assert values(wfa, 2).tolist() == pytest.approx([2 * across, 6 * across**2, 18 * across**3])


def test_an_empty_file_is_zero(path):
    assert not values(read(path, "", num_symbols=2)).any()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("\ufeff0\t1\t1\t0.5\r\n\r\n  1 1  2 \r\n1", {}),
        ("0 1 1 1 5e-1\n1 1 2 2\n1\n", {}),
        ("0 1 a a .5\n1 1 b b\n1 0\n0 inf\n", {"symbols": "ab"}),
    ],
)
def test_other_spellings(path, text, options):
    assert values(read(path, text, **options)).equal(values(read(path, "0 1 1 0.5\n1 1 2\n1\n")))


def test_a_fourth_field_that_could_be_a_weight_or_a_label(path):
    with pytest.raises(ValueError, match="acceptor=False"):
        read(path, "0 1 1 1\n1\n")
    assert values(read_att(path, acceptor=False))[1] == 1
    assert values(read_att(path, acceptor=True))[1] == pytest.approx(math.exp(-1))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("0 1 1\n\n-1 0 1\n", {}, "line 3: expected a state"),
        ("0 1 a\n", {}, "line 1.*pass symbols or symbol_table"),
        ("0 1 c\n", {"symbols": "ab"}, "'c' is not among the symbols"),
        ("0 1 1 2 0.5\n", {}, "transducer"),
        ("0 1 1\n0 1 1 1 0.5\n", {}, "line 2: an arc has 3 or 4 fields"),
        ("0 1 1 0,5\n", {}, "decimals with a point"),
        ("0 1 1 nan\n", {}, "expected a weight"),
        ("0 1 1 Infinity\n", {"semiring": "real"}, "expected a weight"),
        ("0 1 1 800\n", {}, "range of float64"),
        ("0 1 1 -800\n", {}, "range of float64"),
        ("0 0 0\n0 0 1\n0\n", {}, "epsilon arcs.*diverges"),
        ("0 0 0 -1\n0 0 1\n0\n", {}, "epsilon arcs.*diverges"),
        ("0\n", {}, "pass num_symbols"),
        ("0 1 3\n", {"num_symbols": 2}, "at least 3"),
        ("0 1 99999999999\n", {}, "past the limit"),
        ("0 1 1\n", {"semiring": "tropical"}, "log, real"),
        ("0 1 a\n", {"symbols": "a", "symbol_table": "wfa.syms"}, "not both"),
        ("0 1 a\n", {"symbol_table": "wfa.txt"}, "line 1: expected a name and an id"),
        ("a 1\na 2\n", {"symbol_table": "wfa.txt"}, "line 2.*another id"),
    ],
)
def test_bad_files(path, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(path, text, **options)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: random_automaton(2, 2), {}, 'semiring="real"'),
        (lambda: WFA(2, 2, 3), {}, "one output"),
        (positive, {"symbols": "ab"}, "2 names"),
        (positive, {"symbol_table": "wfa.txt"}, "another path"),
        *((positive, {"symbols": ["a", "b", name]}, "cannot hold") for name in ("c d", "c\n0", "", "<eps>")),
    ],
)
def test_what_cannot_be_written_leaves_the_old_file(path, make, options, message):
    path.write_text("old")
    with pytest.raises(ValueError, match=message):
        write_att(make(), path, **options)
    assert path.read_text() == "old"


def openfst_value(string):
    """The sum over the paths of wfa.fst that spell these names."""
    text = "".join(f"{t} {t + 1} {name}\n" for t, name in enumerate(string)) + f"{len(string)}\n"
    distances = pipe(
        [*COMPILE, "--isymbols=wfa.syms"],
        ["fstcompose", "-", "wfa.fst"],
        ["fstshortestdistance", "--reverse", "--delta=1e-12"],
        text=text,
    )
    return math.exp(-float(distances.split()[1]))


@needs_openfst
@pytest.mark.parametrize("beta", [[0.2, 0, 3], [0, 1, 0]])
def test_openfst_gives_our_strings_the_same_weights(path, beta):
    wfa = automaton(beta, positive().B, [0.5, 0.1, 0])
    write_att(wfa, path, symbols=NAMES, symbol_table="wfa.syms")
    pipe([*COMPILE, "--isymbols=wfa.syms", "wfa.txt", "wfa.fst"])
    for string in ([], [2], [0, 1, 2, 1]):
        expected = (functools.reduce(torch.matmul, wfa.B[string], wfa.beta) @ wfa.tau).item()
        assert openfst_value([NAMES[symbol] for symbol in string]) == pytest.approx(expected)


@needs_openfst
@pytest.mark.parametrize("options", [[], ["--acceptor"]])
def test_openfst_removes_epsilon_as_we_do(path, options):
    text = "3 1 0 0.7\n1 3 0 1.5\n1 1 0 2\n1 2 1 0.3\n2 3 0\n3 2 2 -0.2\n2 2 2 1\n2 0.4\n1 3\n"
    removed = pipe(COMPILE, ["fstrmepsilon", "--delta=1e-12"], ["fstprint", *options], text=text)
    torch.testing.assert_close(values(read(path, removed)), values(read(path, text)), rtol=1e-6, atol=0)


@needs_openfst
def test_openfst_intersects_as_we_multiply(path):
    a, b = positive(), positive(states=2)
    write_att(a, "a.txt"), write_att(b, "b.txt")
    pipe([*COMPILE, "b.txt", "b.fst"])
    both = pipe([*COMPILE, "a.txt"], ["fstarcsort"], ["fstintersect", "-", "b.fst"], ["fstprint"])
    torch.testing.assert_close(values(read(path, both)), values(multiply(a, b)), rtol=1e-6, atol=0)
    with pytest.raises(ValueError, match=r"compiled.*fstprint"):
        read_att("b.fst")


def test_a_transducer_with_named_labels_is_called_one(tmp_path):
    (tmp_path / "fst.txt").write_text("0 1 a b\n1\n")
    with pytest.raises(ValueError, match="transducer"):
        read_att(tmp_path / "fst.txt", symbols=["a", "b"])


@pytest.mark.parametrize("text", ["0 0 2 0\n0 1 3 0 1.5\n1\n", "0 1 a b\n1\n", "0 1 1\n0 1 1 2 0.5\n1\n"])
def test_a_transducer_is_called_one_whichever_arcs_have_weights(path, text):
    with pytest.raises(ValueError, match="transducer"):
        read(path, text)


def test_whole_weights_that_may_be_output_labels_are_pointed_out(path):
    with pytest.warns(UserWarning, match="transducer's output label"):
        assert values(read(path, "0 1 1 2\n1\n"))[1] == pytest.approx(math.exp(-2))
