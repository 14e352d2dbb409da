"""Returns decide, in a simulator: each round's candidates are measured, and a loser sits out ever longer."""

import logging
import math
import warnings

from torchwfa.data.features import Features
from torchwfa.data.trajectories import Trajectories
from torchwfa.learning.progress import Stored
from torchwfa.learning.settings import Settings
from torchwfa.learning.values.automaton import ValueAutomaton
from torchwfa.learning.values.screening import model_falls_short, moments_of, shows_the_state
from torchwfa.learning.values.table import table_of
from torchwfa.policies.agent import Agent
from torchwfa.policies.choice import (
    ASKED,
    BEHAVIOUR,
    DIVERGED,
    MEMORYLESS,
    MODEL,
    SHOWN,
    SOUND,
    VALUE,
    Choice,
)
from torchwfa.policies.critics import AutomatonCritic
from torchwfa.policies.curve import Round
from torchwfa.policies.estimate import around
from torchwfa.policies.value_agent import ValueAgent

log = logging.getLogger(__name__)

_CLEAR = 2.0  # standard errors
_ROUNDING = 1e-9  # relative, as in math.isclose


class Contest:
    """
    Attributes:
        choice: as it stands. The model leads until another clearly earns more.
    """

    def __init__(self, settings: Settings) -> None:
        if settings.wanted == BEHAVIOUR:
            raise ValueError("candidate=behaviour is for a log; in a simulator there is no behaviour to copy")
        self._settings, self._asked = settings, settings.wanted != "auto"
        self.choice = Choice(settings.wanted, ASKED, {}) if self._asked else Choice(MODEL, SOUND, {})
        self._critic: AutomatonCritic | None = None
        self._losses = dict.fromkeys((MODEL, VALUE, MEMORYLESS), 0)  # in a row
        self._due = dict.fromkeys(self._losses, 0)  # the round in which each next plays
        self._contested = False  # whether two candidates have yet been measured in one round

    def screen(self, data: Trajectories) -> None:
        """Before each round's model."""
        if not (self._asked or self._contested):
            shown = shows_the_state(data, self._settings)
            self.choice = Choice(MEMORYLESS, SHOWN, {}) if shown else Choice(MODEL, SOUND, {})

    @property
    def _settled(self) -> bool:
        """Whether a critic has won without a contest."""
        return self.choice.winner != MODEL and not self._contested

    @property
    def effort(self) -> float:
        """The share of its usual work that the model's search gets."""
        return 0.25 ** self._losses[MODEL]

    def plays(self, name: str, number: int) -> bool:
        return number >= self._due[name] and not self._settled

    def candidates(
        self, planned: Agent, data: Trajectories, number: int, *, fresh: bool, final: bool
    ) -> dict[str, Agent]:
        """The leader is first. fresh: whether the planned agent is from this round's data."""
        # The last round has few steps to measure by, and a stale model has other bins than a table would.
        names = [MODEL] * fresh + [VALUE] + [MEMORYLESS] * (fresh and not final)
        leader = self.choice.winner
        rivals = [name for name in names if name != leader and not self._asked and self.plays(name, number)]
        if rivals and leader == MODEL:
            tried = self._critic is not None
            if not model_falls_short(planned, data, self._settings, 0.0, tried=tried):
                rivals, self._due = [], self._due | dict.fromkeys(rivals, 2 * number)
        made = {name: self._made(name, planned, data, number) for name in (leader, *rivals)}
        return {name: agent for name, agent in made.items() if agent is not None} or {MODEL: planned}

    def explorer(self, leader: Agent, data: Trajectories) -> Agent:
        """The leader; or for a table, the same with optimism."""
        if self.choice.winner != MEMORYLESS:
            return leader
        moments = moments_of(data, Features.fit(data), self._settings)
        return ValueAgent(
            leader._planned, table_of(moments, self._settings.objective.patience, optimistic=True)
        )

    def decide(self, measured: dict[str, Round], number: int) -> None:
        """measured: what each of the round's candidates earned."""
        leader = next(iter(measured))
        if leader != self.choice.winner:
            self.choice, self._contested = Choice(leader, DIVERGED, {VALUE: None}), True
        if len(measured) == 1:
            return
        self._contested = True
        ahead = [name for name, own in measured.items() if lead(own, measured[leader]) > _CLEAR]
        winner = max(ahead, key=lambda name: measured[name].mean or 0, default=leader)
        for name, own in measured.items():
            lost = lead(measured[winner], own) > _CLEAR or name == MEMORYLESS != winner
            self._losses[name] = (self._losses[name] + 1) * lost
            self._due[name] = number + 2 ** self._losses[name]
        reason = (
            "It earned clearly more in the simulator."
            if winner != MODEL
            else "No other candidate earned clearly more in the simulator."
        )
        returns = self.choice.returns | {
            name: around(own.mean, own.stderr or 0) for name, own in measured.items() if own.mean is not None
        }
        self.choice = Choice(winner, reason, returns)

    def to_stored(self) -> Stored:
        critic = self._critic and self._critic.to_stored()
        return {
            "choice": self.choice._to_stored(),
            "critic": critic,
            "losses": self._losses,
            "due": self._due,
            "contested": self._contested,
        }

    def restore(self, stored: Stored) -> None:
        self.choice, self._contested = Choice._from_stored(stored["choice"]), stored.get("contested", False)
        self._losses, self._due = stored["losses"], stored["due"]
        if own := stored["critic"]:
            self._critic = AutomatonCritic.from_stored(own)

    def _made(self, name: str, planned: Agent, data: Trajectories, number: int) -> Agent | None:
        if name == MODEL:
            return planned
        settings, gamma = self._settings, self._settings.objective.patience
        features = Features.fit(data) if self._critic is None or name == MEMORYLESS else self._critic.features
        moments = moments_of(data, features, settings)
        if name == MEMORYLESS:
            return ValueAgent(planned, table_of(moments, gamma))

        from torchwfa.learning.values import training  # Lightning is slow to import

        start = ValueAutomaton.starting(
            moments,
            features,
            gamma,
            settings.seed,
            spectral=settings.init != "random",
            general=settings.model == "tt",
        )
        log.debug("The spectral start has %d states", start.cell.k)
        # More data can show a longer memory, and then it begins again.
        if self._critic is not None and start.cell.k < 1.5 * len(self._critic.weights["cell.A"]):
            start = ValueAutomaton.of(self._critic)
        led = self.choice.winner == VALUE and self._critic is not None
        regime = training.AS_THE_LEADER if led else training.AS_A_RIVAL
        try:
            self._critic = training.trained(start, moments, gamma, regime, settings.seed + number)
        except training.Diverged:
            warnings.warn(DIVERGED, stacklevel=1)
            self._critic = None
            self.choice = self.choice._replace(returns=self.choice.returns | {VALUE: None})
            return None
        return ValueAgent(planned, self._critic)


def lead(first: Round, second: Round, scale: float = 0.0) -> float:
    """In standard errors; 0 if either was not measured. scale: that of the returns, if these two lack it."""
    if first.mean is None or first.stderr is None or second.mean is None or second.stderr is None:
        return 0.0
    # Returns that never vary have no standard error, but still differ in how they were rounded.
    rounding = _ROUNDING * max(abs(first.mean), abs(second.mean), scale)
    return (first.mean - second.mean) / (math.hypot(first.stderr, second.stderr) + rounding or 1)
