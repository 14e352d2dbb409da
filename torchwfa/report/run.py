"""Everything that a page is made from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torchwfa.data.strings import Split
from torchwfa.planning.graphs.rollouts import Rollouts
from torchwfa.policies.agent import Agent
from torchwfa.report.words import Units

Metrics = dict[str, Any]


@dataclass
class Run:
    agent: Agent
    title: str
    metrics: Metrics
    """As in metrics.json. Any key may be absent."""
    split: Split | None = None
    """The log, as the learner divided it."""
    losses: Sequence[float] = ()
    """On the held-out episodes, before fine-tuning and after each epoch."""
    kept: int = 0
    """Which of those the agent is from."""
    files: dict[str, str] = field(default_factory=dict)
    """What lies beside the page, and what each is for."""

    @cached_property
    def rollouts(self) -> Rollouts:
        return Rollouts(self.agent)

    @cached_property
    def units(self) -> Units:
        return Units.of(self.agent)
