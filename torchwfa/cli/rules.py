"""A threshold rule, as typed: repair if Vibration > 5.5 else run."""

import math
import operator
import re
from typing import Any, NamedTuple

from torchwfa.data.names import Named, Names, as_name, as_number, position
from torchwfa.policies.rule import Reading, Rule

_BRANCH = re.compile(r"(.+?)\s+if\s+(.+?)\s*(>=|<=|==|>|<)\s*(.+?)\s+else\s+")
_ORDERS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
_MOST_LISTED = 12


class _Branch(NamedTuple):
    action: str
    sensor: str
    order: str
    level: str

    def holds(self, value: Any) -> bool:
        if value is None:
            return False
        if self.order == "==":
            return as_name(value) == self.level or as_number(value) == as_number(self.level)
        return bool(_ORDERS[self.order](value, float(self.level)))


def parsed_rule(text: str, log: Named) -> Rule:
    """Any number of branches, and then an action. A missing reading meets no condition."""
    branches, rest, names = [], text.strip(), log._names.shown
    while match := _BRANCH.match(rest):
        branches.append(_Branch(*(part.strip("'\"") for part in match.groups())))
        rest = rest[match.end() :]
    if not rest or re.search(r"(^|\s)(if|else)(\s|$)", rest):
        raise ValueError(
            f"a rule is an action, or is like 'repair if Vibration > 5.5 else run'; got {text!r}"
        )
    otherwise = rest.strip("'\"")
    for action in (*(branch.action for branch in branches), otherwise):
        if position(action, names.actions) < 0:
            raise ValueError(f"the rule has {action!r}, but the actions are {', '.join(names.actions)}")
    for branch in branches:
        _check_condition(branch, names)

    def choose(reading: dict[str, Any]) -> str:
        return next((each.action for each in branches if each.holds(reading[each.sensor])), otherwise)

    return Rule(choose)


def _check_condition(branch: _Branch, names: Names) -> None:
    """One that is misspelt never holds, and would pass for a rule that was judged."""
    try:
        sensor = Reading.of(names, range(len(names.sizes)))[branch.sensor]
    except KeyError as error:
        raise ValueError(f"in the rule, {error.args[0]}") from None
    if branch.order != "==" or sensor in dict(names.bins):
        if not math.isfinite(as_number(branch.level)):
            raise ValueError(f"in the rule, {branch.order} needs a number such as 5.5; got {branch.level!r}")
    elif not any(map(branch.holds, readings := names.readings[sensor])):
        listed = ", ".join(readings[:_MOST_LISTED]) + ", …" * (len(readings) > _MOST_LISTED)
        raise ValueError(f"the rule has {branch.level!r}, but {branch.sensor} is only ever {listed}")
