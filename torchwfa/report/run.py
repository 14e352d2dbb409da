"""Everything that a page is made from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torchwfa.data.strings import Split
from torchwfa.planning.graphs.rollouts import Rollouts
from torchwfa.policies.agent import Agent
from torchwfa.policies.shield import ShieldedAgent
from torchwfa.report.words import Units

Metrics = dict[str, Any]


@dataclass
class Run:
    agent: Agent
    title: str
    metrics: Metrics
    """As in metrics.json. Any key may be absent."""
    split: Split | None = None
    """The log, as the learner read and divided it."""
    losses: Sequence[float] = ()
    """On the held-out episodes, before fine-tuning and after each epoch."""
    kept: int = 0
    """Which of those the agent is from."""
    tried: dict[int, float] = field(default_factory=dict)
    """The search's least held-out loss, by the number of states."""
    files: dict[str, str] = field(default_factory=dict)
    """What lies beside the page, and what each is for."""

    @cached_property
    def rollouts(self) -> Rollouts:
        return Rollouts(self.agent)

    @property
    def model_value(self) -> float:
        return float(self.metrics["model_value"]) if "model_value" in self.metrics else self.rollouts.value

    @property
    def withheld(self) -> bool:
        """The log cannot judge the policy and nothing measured it, so no figure may read as its return."""
        estimate = self.agent.estimate
        return estimate is not None and not estimate.usable and "return_mean" not in self.metrics

    @property
    def opinionated(self) -> bool:
        """Whether the model's own returns may be shown. A shield marks where they rest on nothing."""
        planned = self.agent._on_symbols
        cautious = isinstance(planned, ShieldedAgent) and planned._shield.cautious
        return self.agent._planned is self.agent and not self.withheld and not cautious

    @cached_property
    def units(self) -> Units:
        return Units.of(self.agent)
