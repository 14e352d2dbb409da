"""Acceptors in AT&T text, as OpenFst's fstcompile reads them and its fstprint writes them.

An arc is `source target label [weight]`, and a final state is `state [weight]`. The first line's state is the
only start. Label 0 is epsilon, so symbol s has label s + 1.
"""

import math
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from torchwfa.automata.weights import Weights
from torchwfa.automata.wfa import WFA
from torchwfa.checks import check_cells, check_choice, check_count, check_names
from torchwfa.formats.tokens import describe, is_number, read_text
from torchwfa.storage import PathLike, atomic_write

_SEMIRINGS = ("log", "real")
_EPSILON = "<eps>"
_PROJECT = "keep one side with fstproject"
_MAX_LINES = 2**22
_MAX_EPSILON_STATES = 2048
_MAX_NAME = 1000
_LEAST_COST, _MOST_COST = -math.log(sys.float_info.max), -math.log(math.ulp(0))
_BINARY_MARK = (2125659606).to_bytes(4, "little")

Lines = list[tuple[int, list[str]]]
"""Each line's number and fields."""


def write_att(
    wfa: WFA,
    path: PathLike,
    *,
    semiring: str = "log",
    symbols: Sequence[str] | None = None,
    symbol_table: PathLike | None = None,
) -> None:
    """Write AT&T text, for `fstcompile --acceptor --arc_type=log64`.

    Args:
        semiring: "log" writes −ln w, as OpenFst expects. "real" writes w itself, which may be negative.
        symbols: names to write in place of the labels 1, 2, ….
        symbol_table: where to write the table of those names, for `--isymbols`.
    """
    check_choice("semiring", semiring, _SEMIRINGS)
    if symbol_table is not None and Path(symbol_table).resolve() == Path(path).resolve():
        raise ValueError("the table would replace the automaton; give symbol_table another path")
    (beta,), B, tau = weights = Weights(*(part.detach() for part in Weights.of(wfa)))
    if tau.shape[1] != 1:
        raise ValueError(f"AT&T text holds one output, not {tau.shape[1]}; make an automaton of each")
    if semiring == "log" and any((part < 0).any() for part in weights):
        raise ValueError('the log semiring has no negative weights; pass semiring="real" to keep their signs')
    check_count("the number of lines", int(B.count_nonzero()) + 2 * len(beta) + 1, most=_MAX_LINES)
    labels = [str(label) for label in range(len(B) + 1)] if symbols is None else _labels(symbols, len(B))

    def line(*fields: object, weight: float) -> str:
        if semiring == "log":
            weight = 0.0 - math.log(weight) if weight else math.inf
        return "\t".join([*map(str, fields), "Infinity" if weight == math.inf else repr(weight)])

    def lines() -> Iterator[str]:
        first = int(beta.argmax())
        if beta.count_nonzero() == 1 and beta[first] == 1:
            yield line(first, weight=float(tau[first]))
        else:  # a new state, whose epsilon arcs carry β
            for state in beta.nonzero()[:, 0].tolist() or [0]:
                yield line(len(beta), state, labels[0], weight=float(beta[state]))
            first = -1
        for state, arcs in enumerate(B.transpose(0, 1)):
            for (symbol, target), weight in zip(
                arcs.nonzero().tolist(), arcs[arcs != 0].tolist(), strict=True
            ):
                yield line(state, target, labels[symbol + 1], weight=weight)
            if state != first and (tau[state] or not arcs.any()):
                yield line(state, weight=float(tau[state]))
        if not B[-1].any():  # nothing else would record the size of the alphabet
            yield line(0, 0, labels[-1], weight=0.0)

    _write_lines(path, lines())
    if symbol_table is not None:
        _write_lines(symbol_table, (f"{name}\t{label}" for label, name in enumerate(labels)))


def read_att(
    path: PathLike,
    *,
    semiring: str = "log",
    symbols: Sequence[str] | None = None,
    symbol_table: PathLike | None = None,
    num_symbols: int | None = None,
    acceptor: bool | None = None,
) -> WFA:
    """Read AT&T text as a float64 automaton, which sums over all paths, epsilon arcs included.

    Args:
        semiring: "log" if the file holds −ln w, as OpenFst's do; "real" if it holds w itself.
        symbols: where the labels are names, those names in order; epsilon is `<eps>`.
        symbol_table: or OpenFst's table of them. The name with id n is symbol n − 1.
        num_symbols: by default, the largest label in the names, the table or else the file.
        acceptor: True if an arc has one label; False if it has the same one twice, as from `fstprint` without
            `--acceptor`. It is needed only where the file could be either.
    """
    check_choice("semiring", semiring, _SEMIRINGS)
    if symbols is not None and symbol_table is not None:
        raise ValueError("pass symbols or symbol_table, but not both")
    table = None if symbol_table is None else _read_table(symbol_table)
    if symbols is not None:
        table = {name: label for label, name in enumerate(_labels(symbols, len(symbols)))}
    lines = _read_lines(path)
    width = 3 if (_is_acceptor(path, lines) if acceptor is None else acceptor) else 4

    arcs, arc_weights, finals = [], [], {}
    for number, fields in lines:
        with _located(path, number):
            source = _whole_number("a state", fields[0])
            if len(fields) <= 2:
                finals[source] = _weight(fields[1:], semiring)  # the last one counts, as in OpenFst
            elif len(fields) in (width, width + 1):
                arcs.append((_label(fields[2:width], table), source, _whole_number("a state", fields[1])))
                arc_weights.append(_weight(fields[width:], semiring))
            else:
                hint = f", as in a transducer; {_PROJECT}" if len(fields) == 5 else ""
                raise ValueError(
                    f"an arc has {width} or {width + 1} fields, but there are {len(fields)}{hint}"
                )

    largest = max(table.values() if table else (arc[0] for arc in arcs), default=0)
    if num_symbols is None and not largest:
        raise ValueError(f"{path} has no labelled arcs to give the size of the alphabet; pass num_symbols")
    count = largest if num_symbols is None else check_count("num_symbols", num_symbols, least=max(largest, 1))
    start = int(lines[0][1][0]) if lines else 0
    states = sorted({start, *finals, *(state for arc in arcs for state in arc[1:])})
    check_cells(f"the B of {path}", count, len(states), len(states))

    place = {state: i for i, state in enumerate(states)}
    indices = torch.tensor([(s, place[p], place[q]) for s, p, q in arcs], dtype=torch.int64).view(-1, 3)
    tau = torch.tensor([finals.get(state, 0.0) for state in states], dtype=torch.float64)
    A = tau.new_zeros(count + 1, len(states), len(states))
    A.index_put_(indices.unbind(dim=1), tau.new_tensor(arc_weights), accumulate=True)
    beta = tau.new_tensor([[state == start for state in states]])
    sources = torch.isin(torch.arange(len(states)), indices[indices[:, 0] == 0, 1])
    return _without_epsilon(path, Weights(beta, A[1:], tau[:, None]), A[0], sources).to_wfa(tau)


def _without_epsilon(path: PathLike, weights: Weights, E: Tensor, sources: Tensor) -> Weights:
    """Follow the start and each arc by any number of the epsilon arcs E [k, k].

    `sources` [k] marks the states that those arcs leave. One that has no other use is dropped.
    """
    if not sources.any():
        return weights
    check_count(
        f"the number of states with epsilon arcs in {path}", int(sources.sum()), most=_MAX_EPSILON_STATES
    )
    # E + E² + …, by squaring. A linear solve would leave rounding errors where the weights are 0.
    onward, power = E[sources], E[sources][:, sources]
    for _ in range(50):
        onward, power = onward + power @ onward, power @ power
        if not power.any() or not power.isfinite().all():
            break
    if power.any():
        raise ValueError(f"{path}: a cycle of epsilon arcs weighs 1 or more, so the sum over paths diverges")
    start, B, end = weights
    start, B = start + start[:, sources] @ onward, B + B[..., sources] @ onward
    kept = ~sources | B.any(dim=2).any(dim=0) | end.any(dim=1)
    return Weights(start[:, kept], B[:, kept][:, :, kept], end[kept])


def _is_acceptor(path: PathLike, lines: Lines) -> bool:
    arcs = [fields for _, fields in lines if len(fields) > 2]
    if not arcs or any(len(arc) == 3 for arc in arcs):
        return True
    if any(len(arc) > 4 or not (is_number(arc[2]) or _is_like_a_weight(arc[3])) for arc in arcs):
        return False
    if any(arc[2] != arc[3] for arc in arcs):
        if all(arc[2].isdecimal() and arc[3].isdecimal() for arc in arcs):
            warnings.warn(
                f"{path}: each arc's fourth field is a whole number, and is read as its weight. If it is "
                f"one, pass acceptor=True; if it is a transducer's output label, {_PROJECT}",
                stacklevel=3,
            )
        return True
    if not all(is_number(arc[3]) for arc in arcs):
        return False
    raise ValueError(
        f"{path}: each arc's fourth field repeats its label. Pass acceptor=False if that is an output label, "
        "as from fstprint without --acceptor, or acceptor=True if it is a weight"
    )


def _is_like_a_weight(text: str) -> bool:
    return is_number(text.replace(",", ".")) or text.lower() in ("infinity", "inf")


def _label(fields: list[str], table: dict[str, int] | None) -> int:
    name = fields[0]
    if name != fields[-1]:
        raise ValueError(f"the two labels differ, so this is a transducer; {_PROJECT}")
    if table is None:
        return _whole_number("a label", name, advice="; for names, pass symbols or symbol_table")
    if name not in table:
        raise ValueError(f"the label {describe(name)} is not among the symbols")
    return table[name]


def _weight(fields: list[str], semiring: str) -> float:
    if not fields:
        return 1.0
    (text,) = fields
    if semiring == "log" and text.lower() in ("infinity", "inf"):
        return 0.0
    if not is_number(text):
        hint = f"if it is a transducer's output label, {_PROJECT}"
        hint = "write decimals with a point" if is_number(text.replace(",", ".")) else hint
        raise ValueError(f"expected a weight, but found {describe(text)}; {hint}")
    value = float(text)
    if not math.isfinite(value) or (semiring == "log" and not _LEAST_COST <= value <= _MOST_COST):
        raise ValueError(f"the {semiring} weight {describe(text)} is past the range of float64")
    return math.exp(-value) if semiring == "log" else value


def _whole_number(wanted: str, text: str, advice: str = "") -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise ValueError(f"expected {wanted}, a whole number from 0, but found {describe(text)}{advice}")
    return int(text)


def _labels(symbols: Sequence[str], count: int) -> list[str]:
    """The name of each label, epsilon first."""
    names = check_names("symbols", symbols, count)
    for name in names:
        if name == _EPSILON or " " in name or not name.isprintable() or not 0 < len(name) <= _MAX_NAME:
            raise ValueError(
                f"AT&T text cannot hold the symbol {name[:40]!r}: a name is 1 to {_MAX_NAME:,} printable "
                f"characters with no spaces, and not {_EPSILON}. Rename it, or leave symbols out"
            )
    return [_EPSILON, *names]


def _read_table(path: PathLike) -> dict[str, int]:
    table: dict[str, int] = {}
    for number, fields in _read_lines(path):
        with _located(path, number):
            if len(fields) != 2:
                raise ValueError(f"expected a name and an id, but there are {len(fields)} fields")
            label = _whole_number("an id", fields[1])
            if table.setdefault(fields[0], label) != label:
                raise ValueError(f"the name {describe(fields[0])} already has another id")
    return table


def _read_lines(path: PathLike) -> Lines:
    with Path(path).open("rb") as file:
        if file.read(4) == _BINARY_MARK:
            raise ValueError(f"{path} is a compiled FST; turn it into text with fstprint --acceptor")
    text = read_text(path)
    check_count(f"the number of lines in {path}", text.count("\n"), least=0, most=_MAX_LINES)
    # Only spaces and tabs part the fields: any other character may be a symbol's name.
    lines = enumerate((re.findall(r"[^ \t]+", line) for line in text.split("\n")), start=1)
    return [(number, fields) for number, fields in lines if fields]


def _write_lines(path: PathLike, lines: Iterable[str]) -> None:
    with atomic_write(path) as file:
        file.writelines(f"{line}\n".encode() for line in lines)


@contextmanager
def _located(path: PathLike, number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}, line {number}: {error}") from None
