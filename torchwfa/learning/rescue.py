"""Keep the work of a run that could not finish."""

import tempfile
from pathlib import Path

from torchwfa.data.trajectories import Trajectories
from torchwfa.policies.agent import Agent
from torchwfa.storage import PathLike

_AGENT, _LOG = "agent.pt", "log.csv"


def rescue(data: Trajectories, agent: Agent | None, folder: PathLike | None) -> str:
    """Save both, in a temporary folder if this one will not do, and say where."""
    for wanted in (folder, None):
        try:
            return _saved(data, agent, _free_folder(wanted))
        except OSError as error:
            fault = error
    return f"The work so far could not be kept: {fault}"


def _saved(data: Trajectories, agent: Agent | None, folder: Path) -> str:
    from torchwfa.formats.log import write_log  # pandas is slow to import

    if agent is not None:
        agent.save(folder / _AGENT)
    write_log(data, folder / _LOG)
    best = "there is no agent yet" if agent is None else f"the best agent in {folder / _AGENT}"
    return f"The {data.num_steps:,} steps so far are kept in {folder / _LOG}, and {best}"


def _free_folder(wanted: PathLike | None) -> Path:
    """That folder, unless that would overwrite something; then a new one inside it."""
    if wanted is None or any(Path(wanted, name).exists() for name in (_AGENT, _LOG)):
        wanted = tempfile.mkdtemp(prefix="torchwfa-", dir=wanted)
    return Path(wanted).resolve()
