"""A stochastic process as tables of probabilities, and the scan through them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchwfa import kernels
from torchwfa.automata.process import Events

# Small enough to mean "never", and large enough that a product of two is not a denormal.
LEAST_PROBABILITY = 1e-12
_LEAST_LOG_GAIN = -30.0


class Tables(NamedTuple):
    """A POMDP's distributions, each along its last axis; or their counts, or their logits.

    An event's matrix is the tensor train `moves()[action, level]` · diag(emission₁) ⋯ diag(emissionₘ).
    Factors are padded to the size N of the largest.
    """

    start: Tensor
    """[2, k]: the state at the start of an episode, and in the middle of one."""
    first: Tensor
    """[factors, k, N]: what is seen before the first action."""
    transition: Tensor
    """[actions, k, levels · k]: the reward's level and the next state, drawn together."""
    emission: Tensor
    """[factors, actions, k, N + 1]: what the next state shows; or, in the first factor, that it all ends.

    Tied tables have one action here, which stands for all."""

    @property
    def num_states(self) -> int:
        return self.start.shape[1]

    @property
    def tied(self) -> bool:
        """Whether what a state shows is the same after every action."""
        return self.emission.shape[1] == 1

    def untied(self) -> Tables:
        return self._replace(emission=self.emission.expand(-1, len(self.transition), -1, -1))

    def by_level(self) -> Tensor:
        """`transition` as [actions, k, levels, k]."""
        return self.transition.unflatten(2, (-1, self.num_states))

    def moves(self) -> Tensor:
        """`transition` as [actions · levels, k, k]."""
        return self.by_level().transpose(1, 2).flatten(0, 1)

    def move_of(self, events: Events) -> Tensor:
        """[events]: each one's index in `moves`."""
        return events.action * (self.transition.shape[2] // self.num_states) + events.level

    def normalised(self) -> Tables:
        floored = (table.clamp(min=1e-20) for table in self)
        return Tables(*((row / row.sum(-1, keepdim=True)).clamp(min=LEAST_PROBABILITY) for row in floored))

    def mapped(self, rows: Tensor, columns: Tensor) -> Tables:
        """Onto k′ new states: `rows` [k, k′] maps the state that is given, and `columns` the one drawn."""
        transition = rows.T @ (self.by_level() @ columns).flatten(2)
        return Tables(self.start @ columns, rows.T @ self.first, transition, rows.T @ self.emission)

    def shown(self, events: Events) -> tuple[Tensor, Tensor]:
        """log P(observation | action, next state), as a part [events, k] that peaks at 0 plus [events]."""
        emission = torch.cat([self.emission, self.emission[..., :-1].sum(dim=3, keepdim=True)], dim=3)
        return _log_product(emission, events.action * (not self.tied), events.observation)

    def shown_first(self, first: Tensor) -> tuple[Tensor, Tensor]:
        """As `shown`, for first observations [strings, factors]."""
        table = torch.nn.functional.pad(self.first, (0, 2), value=1)[:, None]
        return _log_product(table, first.new_zeros(len(first)), first)

    def scan(
        self, events: Events, first: Tensor, x: Tensor, lengths: Tensor, *, every_step: bool
    ) -> tuple[Tensor, Tensor]:
        """`kernels.scan` for strings of events x [batch, time], after first observations [batch, factors]."""
        events, x = events.occurring(x)
        (log_shown, peak), (log_first, first_peak) = self.shown(events), self.shown_first(first)
        midway = first[:, 0] == self.first.shape[2]
        states, log_scale = kernels.scan(
            self.start[midway.long()] * log_first.exp(), self.moves(), self.move_of(events)[x], lengths,
            every_step=every_step, gains=kernels.Gains(log_shown, x),
        )  # fmt: skip
        running = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        peaks = torch.cat([first_peak[:, None], peak[x] * running], dim=1).to(log_scale.dtype)
        return states, log_scale + (peaks.cumsum(dim=1) if every_step else peaks.sum(dim=1))


def _log_product(table: Tensor, action: Tensor, readings: Tensor) -> tuple[Tensor, Tensor]:
    """log Π_f table[f, action, :, readings[f]], less its peak over states (lest it underflow); and that."""
    from torchwfa.kernels.lookup import summed_rows  # numba is slow to import

    total = summed_rows(table.clamp(min=LEAST_PROBABILITY / 2).log().mT, action, readings)
    peak = total.detach().amax(dim=1)
    relative = total - peak[:, None]
    # The floor leaves the gradient whole, since EM reads its counts from that.
    return relative + (_LEAST_LOG_GAIN - relative.detach()).relu(), peak
