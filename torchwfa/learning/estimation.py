"""`estimate`: judge any policy on any log."""

from collections.abc import Mapping, Sequence

from torchwfa.bars import bar
from torchwfa.checks import check_seed
from torchwfa.data.encoding import check_trajectories
from torchwfa.data.fingerprint import fingerprint, shares_episodes
from torchwfa.data.names import Named
from torchwfa.data.stream import Data, sample_of
from torchwfa.data.trajectories import Trajectories
from torchwfa.evaluation.off_policy.resolution import resolved, with_masks_shown
from torchwfa.evaluation.off_policy.symbols import on_symbols
from torchwfa.evaluation.off_policy.verdict import verdict
from torchwfa.learning.judge import MODELS, Judge
from torchwfa.learning.renewal import estimate_on_lives
from torchwfa.learning.settings import Settings
from torchwfa.learning.values.unseen import estimate_by_critic
from torchwfa.learning.views import view_of
from torchwfa.policies.agent import Agent
from torchwfa.policies.codebook_agent import CodebookAgent
from torchwfa.policies.estimate import Estimate
from torchwfa.policies.objective import Objective
from torchwfa.policies.policy import Policy, check_policy
from torchwfa.policies.rule import Rule
from torchwfa.policies.value_agent import ValueAgent
from torchwfa.threads import serial_blas


@serial_blas()
def estimate(
    policy: Policy,
    data: Data,
    gamma: float | None = None,
    *,
    against: Policy | None = None,
    horizon: int | None = None,
    renewal: Mapping[str, float] | None = None,
    seed: int = 0,
) -> Estimate:
    """What a log says that an agent, a `Rule` or any other `Policy` would earn, and whether that is a gain.

    An agent's actions and sensors are matched by name. A policy of your own goes by the log's indices.

    Args:
        gamma: by default the policy's, or else the baseline's, or else 0.95.
        against: a baseline to measure the gain from, in place of the policy that made the log.
        horizon, renewal: as in `fit`; by default the first agent's, as are the prices of `replan`.
    """
    policies = [
        check_policy("policy", policy),
        *([] if against is None else [check_policy("against", against)]),
    ]
    check_trajectories(sample := sample_of(data))
    offered = gamma, *(getattr(each, "gamma", None) for each in policies), Settings.gamma
    own = next((each._objective for each in policies if isinstance(each, Agent)), Objective(Settings.gamma))
    settings = Settings(
        gamma=next(value for value in offered if value is not None), seed=check_seed(seed), rules=own.rules,
        horizon=own.horizon if horizon is None else horizon,
        renewal=own.renewal if renewal is None else renewal, prices=own.prices,
    )  # fmt: skip
    if any(getattr(each, "sees_rewards", False) for each in policies) and not sample.sees_rewards:
        sample = sample._seeing_rewards()
    learned = [isinstance(each, Agent) and shares_episodes(each._log, sample) for each in policies]
    # The model that such an agent beat is a poor judge of it.
    if (
        isinstance(policy, ValueAgent)
        and against is None
        and policy.actions == sample.actions
        and not (settings.horizon or settings.renewal)
    ):
        if not learned[0]:
            return estimate_by_critic(policy, sample, settings.objective)
        if (
            policy.estimate is not None
            and policy.gamma == settings.gamma
            and policy._log == fingerprint(sample)
        ):
            return policy.estimate
    if settings.renewal:
        return estimate_on_lives(policies, learned, settings.objective.as_judged(sample), settings)
    return estimate_in(settings.objective.as_judged(sample), data, policies, learned, settings)


@bar("Estimating", MODELS, "models")
def estimate_in(
    sample: Trajectories, data: Data, policies: Sequence[Policy], learned: Sequence[bool], settings: Settings
) -> Estimate:
    """In a new model of the sample. learned: whether each policy has seen it."""
    rules_alone = sample._names.gauges and all(isinstance(each, Rule) for each in policies)
    coding = view_of(sample, settings).coding if rules_alone else None
    if coding or any(isinstance(each, CodebookAgent) for each in policies):
        (finer, readers), advice = (
            on_symbols(sample, policies, coding),
            list[int | None]([None] * len(policies)),
        )
    else:
        finer, advice = resolved(sample, policies)
        readers = [(each, each._names if isinstance(each, Named) else sample._names) for each in policies]
    judge = Judge(with_masks_shown(finer), None if settings.prices else data, settings, None)
    judged = [
        judge.judged(*reader, sensor, cross_fit=seen)
        for reader, sensor, seen in zip(readers, advice, learned, strict=True)
    ]
    return verdict(judge.log, judged[0], judged[1] if judged[1:] else None, data.num_steps)
