"""What an estimate takes on trust, and what a log lacks, in plain words."""

from numpy.typing import NDArray

from torchwfa.data.trajectories import Trajectories

ASSUMPTIONS = (
    "Whoever chose the logged actions saw no hidden state: nothing that the log leaves out. If they did "
    "(a noise, a hunch, another record), actions seem to cause what they only foresaw, and this estimate "
    "can be far out.",
    "The process will behave as it did while it was logged, and episodes will start as the logged ones did.",
    "Episodes are independent, and one that stops without being marked as terminated would have gone on.",
    "The policy will get the same readings as the log has, and they will be missing as often.",
    "Nothing matters that the log never shows, such as a rare disaster or wear that takes longer to appear.",
)

_FEWEST_STEPS, _STEPS_FOR_EACH_ACTION, _FEWEST_STARTS = 200, 20, 10


def too_small(data: Trajectories) -> bool:
    return data.num_steps < _least_steps(data)


def shortfall(data: Trajectories) -> str | None:
    """Why no gain can be claimed from this log, if that is so."""
    lacks = []
    if too_small(data):
        lacks.append(
            f"The log is too small to judge a policy by: it has {_counted(data.num_steps, 'step')}, and "
            f"needs at least {_least_steps(data):,}. The policy is a guess, and no gain is claimed."
        )
    if len(data.actions) == 1:
        lacks.append(
            f"The log has only one action, '{data.actions[0]}', so there is nothing to choose and no gain "
            "to claim. Log the other actions too."
        )
    return " ".join(lacks) or None


def doubts(data: Trajectories, worse: NDArray) -> list[str]:
    """worse: [members], whether the policy earns less than the logger in each."""
    found = []
    if worse.any():
        found.append(
            f"The policy does worse than the logger in {worse.sum()} of {len(worse)} other models fitted "
            "to this log. A longer log, with some actions chosen at random, would tell them apart."
        )
    if data.num_episodes < _FEWEST_STARTS:
        found.append(
            f"The log shows how an episode starts only {_counted(data.num_episodes, 'time')}, "
            "so returns are partly those from a typical moment of it."
        )
    return found


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _least_steps(data: Trajectories) -> int:
    return max(_FEWEST_STEPS, _STEPS_FOR_EACH_ACTION * len(data.actions))
