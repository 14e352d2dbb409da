"""A controller times an automaton is an automaton, so the theorem gives the controller's exact return."""

import torch
from torch import Tensor, nn

from torchwfa.automata.wfa import WFA


class ProductWFA(WFA):
    """A state is a pair (node, state of the process), and it holds what the ValueHead reads: M and τ.

    Args:
        operators: [actions, observations, k, k], the process's B_ao with the policy divided out.
        rewards: [k, actions]
        acting: [nodes, actions], ψ(a | n).
        moving: [nodes, observations, nodes], η(n′ | n, o).
    """

    def __init__(self, operators: Tensor, rewards: Tensor, acting: Tensor, moving: Tensor) -> None:
        nn.Module.__init__(self)  # WFA's own would make β, B and τ free parameters
        self._operators, self._rewards, self._acting, self._moving = operators, rewards, acting, moving

    @property
    def M(self) -> Tensor:
        steps = torch.einsum("na,nom->nmao", self._acting, self._moving)
        return torch.einsum("nmao,aost->nsmt", steps, self._operators).flatten(2).flatten(0, 1)

    @property
    def tau(self) -> Tensor:  # type: ignore[override]
        return (self._acting @ self._rewards.T).flatten()
