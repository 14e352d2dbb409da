"""A threshold rule, as typed: repair if Vibration > 5.5 else run."""

import math
import operator
import re
from typing import Any

from torchwfa.data.names import as_name, as_number
from torchwfa.policies.rule import Rule

_BRANCH = re.compile(r"(.+?)\s+if\s+(.+?)\s*(>=|<=|==|>|<)\s*(.+?)\s+else\s+")
_ORDERS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}


def parsed_rule(text: str) -> Rule:
    """Any number of branches, and then an action. A missing reading meets no condition."""
    branches, rest = [], text.strip()
    while match := _BRANCH.match(rest):
        action, sensor, order, level = (part.strip("'\"") for part in match.groups())
        if order != "==" and not math.isfinite(as_number(level)):
            raise ValueError(f"in the rule, {order} needs a number such as 5.5; got {level!r}")
        branches.append((action, sensor, order, level))
        rest = rest[match.end() :]
    if not rest or re.search(r"(^|\s)(if|else)(\s|$)", rest):
        raise ValueError(
            f"a rule is an action, or is like 'repair if Vibration > 5.5 else run'; got {text!r}"
        )

    def choose(reading: dict[str, Any]) -> str:
        met = (action for action, sensor, order, level in branches if _holds(reading[sensor], order, level))
        return next(met, rest.strip("'\""))

    return Rule(choose)


def _holds(value: Any, order: str, level: str) -> bool:
    if value is None:
        return False
    if order == "==":
        return as_name(value) == level or value == as_number(level)
    return bool(_ORDERS[order](value, float(level)))
