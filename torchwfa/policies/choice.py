"""Which kind of policy an agent is, and why."""

from __future__ import annotations

from typing import Any, NamedTuple

from torchwfa.policies.estimate import Interval

MODEL, VALUE, MEMORYLESS, BEHAVIOUR = "model", "value", "memoryless", "behaviour"
CANDIDATES = {
    MODEL: "the plan on a model of the process",
    VALUE: "the value automaton, which learns from returns alone",
    MEMORYLESS: "a table of the last observation",
    BEHAVIOUR: "the logger's likeliest decision, or in a simulator a random one",
}
ASKED = "The settings asked for it."
SOUND = "A test found little in the history that predicts reward and that the model leaves out."
SHOWN = "There are many observations, and a test found that the last one is all that matters."
OUTDONE = "Acting at random earned clearly more than anything that was learned."
DIVERGED = "The value automaton diverged in training, and was dropped."


class Choice(NamedTuple):
    winner: str
    """"model", "value", "memoryless" or "behaviour"."""
    reason: str
    returns: dict[str, Interval | None]
    """What each candidate that was tried earned in the comparison; None for one that diverged."""

    def _to_stored(self) -> dict[str, Any]:
        return self._asdict() | {
            "returns": {name: own and own._asdict() for name, own in self.returns.items()}
        }

    @classmethod
    def _from_stored(cls, stored: dict[str, Any]) -> Choice:
        returns = {name: own and Interval(**own) for name, own in stored["returns"].items()}
        if not {stored["winner"], *returns} <= CANDIDATES.keys():
            raise ValueError("there is no such candidate")
        return cls(stored["winner"], str(stored["reason"]), returns)
