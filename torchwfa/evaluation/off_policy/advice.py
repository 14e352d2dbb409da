"""What an estimate takes on trust, and what to log next, in the log's own words."""

from collections.abc import Iterator

import numpy as np

from torchwfa.data.names import counted
from torchwfa.data.support import readings_before
from torchwfa.evaluation.off_policy.doubly_robust import DoublyRobust
from torchwfa.evaluation.off_policy.linearised import Linearised
from torchwfa.evaluation.off_policy.logged import Logged
from torchwfa.evaluation.off_policy.support import Departure, Support, phrases
from torchwfa.policies.estimate import Interval

ASSUMPTIONS = (
    "Whoever chose the logged actions saw no hidden state: nothing that the log leaves out. If they did "
    "(a noise, a hunch, another record), actions seem to cause what they only foresaw, and this estimate "
    "can be far out.",
    "The process will behave as it did while it was logged, and episodes will start as the logged ones did.",
    "Episodes are independent, and one that stops without being marked as terminated would have gone on.",
    "The policy will get the same readings as the log has, and they will be missing as often.",
    "Nothing can happen that is worse than the worst in the log, such as a disaster that it never shows.",
)

_NOTABLE, _MOST_NAMED, _FEWEST_STARTS, _TRIAL_STEPS, _HOPELESS = 0.005, 3, 10, 30, 100


def unlogged(who: str, support: Support) -> str:
    named = "; ".join(step.what for step in support.blind_steps()[:_MOST_NAMED])
    return (
        f"{who} does what the log never shows at {support.blind_share:.1%} of its steps, so where that "
        f"leads is unknown. If it is safe, try each of these about {_TRIAL_STEPS} times: {named}."
    )


def outstayed(who: str, stay: Departure) -> str:
    return (
        f"{who} {stay.what} at {stay.share:.0%} of its steps, and the log cannot show what wears out by "
        "then. If it is safe, let some episodes go on in that way for longer, and log them."
    )


def next_steps(
    log: Logged, method: DoublyRobust, support: Support, gain: Linearised | None, interval: Interval
) -> Iterator[str]:
    """gain: None, if the log cannot judge it."""
    if gain is not None and support.blind_share >= _NOTABLE:
        yield unlogged("The policy", support)
    if gain is not None and (starts := int(np.count_nonzero(~log.data._midway))) < _FEWEST_STARTS:
        yield f"The log shows how an episode starts only {counted(starts, 'time')}, so that part is a guess."
    if gain is None:
        yield "Keep current practice meanwhile."
    elif interval.low <= 0 <= interval.high and gain.margins.any():
        yield f"{_how_much_more(log, method, gain)} Keep current practice meanwhile."


def _how_much_more(log: Logged, method: DoublyRobust, gain: Linearised) -> str:
    """Chance's margin falls as the root of the data."""
    confirmed, margin = gain.value - gain.bias[0], gain.margins[0]
    if confirmed * np.sqrt(_HOPELESS) <= margin:
        start = "The log shows no gain. To halve the doubt"
        factor = 4.0
    else:
        start = "If the gain is as large as it seems, then to show it"
        factor = max(1.5, (margin / confirmed) ** 2)
    more = float(f"{(factor - 1) * log.data.num_steps:.1g}")
    return f"{start}, log about {more:,.0f} more steps. These would help most: {_most_needed(log, method)}."


def _most_needed(log: Logged, method: DoublyRobust) -> str:
    """The logged steps that weigh most in the estimate, by the sensor that sets them apart best."""
    data, names, found = log.data, log.data._names.shown, []
    squares = method.own_weights[0] ** 2 * (method.residuals**2 + 1e-300)
    for sensor, reading in enumerate(readings_before(data).T):
        texts = [f" after {text}" for text in phrases(names, sensor)] + [" with no reading"]
        pairs, group, uses = np.unique(
            reading * len(names.actions) + data.action, return_inverse=True, return_counts=True
        )
        # One more step of a kind lowers the variance by its share, over the steps that it already has.
        share = np.bincount(group, squares)
        worth = np.where(share >= share.max() / 10, share / uses, 0)
        best = [at for at in np.argsort(-worth, kind="stable")[:_MOST_NAMED] if worth[at] or not worth.any()]
        values, actions = np.divmod(pairs[best], len(names.actions))
        steps = zip(values, actions, uses[best], strict=True)
        named = (
            f"'{names.actions[a]}'{texts[value]}, logged {counted(int(count), 'time')}"
            for value, a, count in steps
        )
        found.append((worth[best].sum(), "; ".join(named)))
    return max(found)[1]
