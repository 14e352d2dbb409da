"""The part of the reward that its levels round off."""

import torch

from torchwfa.data.strings import Alphabet, Strings
from torchwfa.models.process import ProcessWFA

_MAX_STEPS, _PART_STEPS = 1_000_000, 50_000
_RIDGE = 1.0


@torch.no_grad()
def fit_reward_offsets(wfa: ProcessWFA, alphabet: Alphabet, strings: Strings) -> None:
    """Regress each action's residual rewards on the state. The offsets stay 0 where levels are exact."""
    if not strings.residuals.any():
        return
    k = wfa.num_states
    gram = _RIDGE * torch.eye(k, dtype=torch.float64).repeat(wfa.num_actions, 1, 1)
    moments = gram.new_zeros(wfa.num_actions, k)
    for part in strings.head(_MAX_STEPS).batches(_PART_STEPS):
        states, _ = wfa.scan_events(alphabet.events, part.first, part.symbols, part.lengths)
        beliefs = wfa.beliefs(states[:, :-1]).double()
        actions = alphabet.events.action[part.symbols].masked_fill(~part.mask(), -1)
        for action in range(wfa.num_actions):
            taken = actions == action
            gram[action] += beliefs[taken].T @ beliefs[taken]
            moments[action] += beliefs[taken].T @ part.residuals[taken].double()
    wfa.reward_offsets.copy_(torch.linalg.solve(gram, moments).T)
