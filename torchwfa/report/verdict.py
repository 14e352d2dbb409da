"""Whether a policy is worth using, in a sentence, with the figures behind it."""

from typing import Any, NamedTuple

from torchwfa.evaluation.simulation import Evaluation
from torchwfa.learning.interaction import chosen_round
from torchwfa.policies.agent import Agent
from torchwfa.policies.choice import BEHAVIOUR
from torchwfa.policies.estimate import NINETY_PERCENT, Estimate, Interval, around
from torchwfa.report.words import Units, percent


class Verdict(NamedTuple):
    tone: str
    """"good", "unsure" or "bad"."""
    headline: str
    detail: str


def measured(metrics: dict[str, Any]) -> Interval | None:
    """What the policy earned in a simulator."""
    if "return_mean" not in metrics:
        return None
    return around(metrics["return_mean"], metrics.get("return_stderr", 0))


def claims(estimate: Estimate | None) -> Estimate | None:
    """None too where the log cannot judge the policy."""
    return estimate if estimate is not None and estimate.usable else None


def verdict(metrics: dict[str, Any], estimate: Estimate | None, units: Units) -> Verdict:
    """A measurement outranks an estimate, and the model's own opinion is never a verdict."""
    if (own := measured(metrics)) is not None:
        return _of_measurement(own, metrics, units)
    if estimate is not None and claims(estimate):
        return _of_estimate(estimate, units)
    if estimate is not None:
        return Verdict("bad", "This log cannot judge a policy, so nothing is claimed.", estimate.warnings[0])
    return Verdict(
        "unsure",
        "This policy has not been judged.",
        "There is no measurement of it, and no estimate from a log. A model flatters its own policy, so the "
        "model's figure is not evidence.",
    )


def _of_measurement(own: Interval, metrics: dict[str, Any], units: Units) -> Verdict:
    detail = f"In the simulator it {units.verb} {units.amount(own.value)}"
    if (random := metrics.get("random_return")) is None:
        return Verdict("unsure", "The policy was measured, but has no baseline.", f"{detail}.")
    detail += f", where acting at random {units.verb} {units.amount(random)}."
    if whole := metrics.get("whole_episodes"):
        detail += f" Over a whole episode, undiscounted, it {units.verb} {units.amount(whole['mean'])}."
    # In rounds, the random policy's return is itself a measurement from few episodes.
    doubt = NINETY_PERCENT * (metrics.get("curve", [{}])[0].get("stderr") or 0) + 1e-3 * abs(random)
    if own.low > random + doubt:
        return Verdict("good", "The policy beats acting at random.", detail)
    if own.high < random - doubt:
        return Verdict("bad", "The policy does worse than acting at random.", detail)
    return Verdict("unsure", "The policy is not clearly better than acting at random.", detail)


def _of_estimate(estimate: Estimate, units: Units) -> Verdict:
    gain, other = estimate.gain, estimate.baseline or estimate.logger
    name, rival = (
        ("the baseline",) * 2 if estimate.baseline else ("the logged decisions", "the decisions in the log")
    )
    detail = (
        f"Its {units.total} is probably {units.between(estimate.low, estimate.high)}, where that of "
        f"{name} is {units.between(other.low, other.high)}."
    )
    if estimate.established:
        detail = (
            f"{saving(estimate, units)} {detail} The {'saving' if units.costs else 'gain'} is very likely "
        )
        detail += (
            f"at least {units.money(gain.low)}, provided that whoever made the logged decisions knew no "
        )
        detail += "more than the log shows."
        return Verdict("good", f"The policy beats {rival}.", detail)
    if gain.high < 0:
        return Verdict("bad", f"The policy does worse than {rival}.", f"{detail} Do not switch to it.")
    detail += " The difference could be chance, so keep current practice meanwhile."
    return Verdict("unsure", "The log does not show that the policy is any better.", detail)


def saving(estimate: Estimate, units: Units) -> str:
    gain, other = estimate.gain.value, (estimate.baseline or estimate.logger).value
    text = f"It {'saves' if units.costs else 'gains'} about {units.money(gain)} {units.span}"
    if units.sign * other > 0 and (not units.costs or gain <= -other):
        text += f", {percent(gain / abs(other))} {'less' if units.costs else 'more'} than "
        verb = "cost" if units.costs else "earn"
        text += f"the baseline {verb}s" if estimate.baseline else f"the logged decisions {verb}"
    return f"{text}."


def curve_metrics(agent: Agent) -> dict[str, Any]:
    """Every step of a user's environment counts against the budget, so these are all the measurements."""
    curve, at_random = agent.curve, agent.choice is not None and agent.choice.winner == BEHAVIOUR
    uniform, chosen = curve[0], curve[0 if at_random else chosen_round(curve)]
    found = {"return_mean": chosen.mean, "return_stderr": chosen.stderr, "random_return": uniform.mean}
    points = [point._asdict() | {"whole": point.whole and point.whole._asdict()} for point in curve]
    metrics = {"curve": points, **found, "whole_episodes": chosen.whole and chosen.whole._asdict()}
    return {name: value for name, value in metrics.items() if value is not None}


def evaluation_metrics(evaluation: Evaluation) -> dict[str, Any]:
    return ({"rates": evaluation.rates._asdict()} if evaluation.rates else {}) | {
        "return_mean": evaluation.mean,
        "return_stderr": evaluation.stderr,
        "random_return": evaluation.random,
    }


def judged(metrics: dict[str, Any], agent: Agent) -> dict[str, Any]:
    """The metrics, after the verdict and the agent's estimate."""
    first: dict[str, Any] = {"verdict": verdict(metrics, agent.estimate, Units.of(agent)).headline}
    first |= {key: own for key in ("horizon", "renewal", "rules") if (own := getattr(agent, key))}
    if agent.estimate is not None and agent.estimate.established and "return_mean" not in metrics:
        first["saving"] = saving(agent.estimate, Units.of(agent))
    if agent.estimate is not None:
        first["estimate"] = {"established": agent.estimate.established} | agent.estimate.to_stored()
    if agent.choice is not None:
        first["choice"] = agent.choice._to_stored()
    return first | metrics
