"""Weighted finite automata for PyTorch: a fast layer, and a way from trajectories to a policy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchwfa import functional
from torchwfa.automata.stochastic import StochasticWFA
from torchwfa.automata.tensor_train import TensorTrainWFA
from torchwfa.automata.value import ValueHead
from torchwfa.automata.wfa import WFA

if TYPE_CHECKING:
    from torchwfa.data.trajectories import Trajectories
    from torchwfa.envs.gridworld import gridworld
    from torchwfa.envs.noise import with_noise
    from torchwfa.envs.pocman import pocman
    from torchwfa.envs.pomdp import POMDP
    from torchwfa.envs.simulator import Simulator, sample
    from torchwfa.envs.tiger import tiger
    from torchwfa.formats.log import read_log
    from torchwfa.formats.pomdp_file import read_pomdp
    from torchwfa.planning.agent import Agent, load
    from torchwfa.planning.evaluation import evaluate
    from torchwfa.planning.solve import solve
    from torchwfa.spectral.start import spectral_init
    from torchwfa.spectral.stream import HankelSketch
    from torchwfa.training.datamodule import TrajectoryDataModule
    from torchwfa.training.module import FineTuner
    from torchwfa.training.pipeline import fit

__all__ = [
    "POMDP",
    "WFA",
    "Agent",
    "FineTuner",
    "HankelSketch",
    "Simulator",
    "StochasticWFA",
    "TensorTrainWFA",
    "Trajectories",
    "TrajectoryDataModule",
    "ValueHead",
    "evaluate",
    "fit",
    "functional",
    "gridworld",
    "load",
    "pocman",
    "read_log",
    "read_pomdp",
    "sample",
    "solve",
    "spectral_init",
    "tiger",
    "with_noise",
]

# Imported on first use, so that the layer does not wait for Lightning, numba, scipy or pandas.
_HOMES = {
    "Agent": "planning.agent",
    "FineTuner": "training.module",
    "HankelSketch": "spectral.stream",
    "POMDP": "envs.pomdp",
    "Simulator": "envs.simulator",
    "Trajectories": "data.trajectories",
    "TrajectoryDataModule": "training.datamodule",
    "evaluate": "planning.evaluation",
    "fit": "training.pipeline",
    "gridworld": "envs.gridworld",
    "load": "planning.agent",
    "pocman": "envs.pocman",
    "read_log": "formats.log",
    "read_pomdp": "formats.pomdp_file",
    "sample": "envs.simulator",
    "solve": "planning.solve",
    "spectral_init": "spectral.start",
    "tiger": "envs.tiger",
    "with_noise": "envs.noise",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchwfa' has no attribute {name!r}")
    return getattr(import_module(f"torchwfa.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
