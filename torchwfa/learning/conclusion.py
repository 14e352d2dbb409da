"""From a plan to the agent that users get, and its estimate."""

from torchwfa.bars import bar
from torchwfa.data.fingerprint import fingerprint
from torchwfa.data.stream import Data, mapped, sample_of
from torchwfa.data.trajectories import Trajectories
from torchwfa.evaluation.off_policy.verdict import verdict
from torchwfa.learning.estimation import estimate_in
from torchwfa.learning.judge import MODELS, Judge
from torchwfa.learning.landmarks import prognosis_of
from torchwfa.learning.monitoring import monitor_of
from torchwfa.learning.renewal import estimate_on_lives
from torchwfa.learning.settings import Settings
from torchwfa.learning.shielding import shielded
from torchwfa.learning.views import View
from torchwfa.models.process import ProcessWFA
from torchwfa.models.stochastic import StochasticWFA
from torchwfa.policies.agent import Agent
from torchwfa.policies.estimate import Estimate
from torchwfa.ranks import ALONE, Ranks


def concluded(planned: Agent, view: View, data: Trajectories, settings: Settings) -> Agent:
    """With its shield, monitor and prognosis, and reading the log's own sensors."""
    planned._log, judged = fingerprint(data), settings.objective.as_judged(data)
    agent = view.agent(shielded(planned, view(judged), settings.seed) if settings.shield else planned)
    agent._monitor = monitor_of(agent, judged, settings.seed)
    if settings.model != "signed":
        agent._prognosis = prognosis_of(agent, judged, settings.seed)
    return agent


@bar("Estimating", MODELS, "models")
def estimate_of(
    agent: Agent, view: View, wfa: ProcessWFA, logged: Data, settings: Settings, ranks: Ranks = ALONE
) -> Estimate:
    """wfa: the agent's automaton. Every rank calls it."""
    data, start = (
        mapped(logged, settings.objective.as_judged),
        wfa if isinstance(wfa, StochasticWFA) else None,
    )
    sample, planned = sample_of(data), agent._on_symbols
    if settings.renewal:
        return ranks.led(lambda: estimate_on_lives([agent], [True], sample, settings, (view, start)))
    if sample.allowed is not None:  # the agent's own model cannot draw the masks
        return ranks.led(lambda: estimate_in(sample, data, [agent], [True], settings))
    if start is None and ranks.size > 1:  # it searches for states, on which the ranks might not agree
        return ranks.led(lambda: estimate_of(agent, view, wfa, logged, settings))
    judge = Judge(view(sample), data, settings, start, ranks=ranks)
    judge.prepare()
    return ranks.led(
        lambda: verdict(
            judge.log, judge.judged(planned, planned._names, None, cross_fit=True), None, data.num_steps
        )
    )
