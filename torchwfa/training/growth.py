"""Starts for a fit, made from the last one: with more states, with noise, or with other ties."""

import torch

from torchwfa.automata.tables import Tables
from torchwfa.training.likelihood import Likelihood

_LEAK = 0.01


def grown(likelihood: Likelihood, tables: Tables, copies: int, generator: torch.Generator) -> Tables:
    """Copies of the automaton, weakly joined: which copy it is in can carry a cue for a long time."""
    larger = with_copies(tables, copies * tables.num_states)
    block = torch.arange(larger.num_states) // tables.num_states
    weight = torch.where(block[:, None] == block, 1, _LEAK)
    joined = larger._replace(transition=(larger.by_level() * weight[:, None]).flatten(2)).normalised()
    return blurred(likelihood, joined, share=0.02, noise=0.7, generator=generator)


def with_copies(tables: Tables, num_states: int) -> Tables:
    """The same process on more states: new state j is a copy of state j mod k."""
    members = torch.eye(tables.num_states)[:, torch.arange(num_states) % tables.num_states]
    return tables.mapped(rows=members, columns=members / members.sum(dim=1, keepdim=True))


def blurred(
    likelihood: Likelihood, tables: Tables, share: float, noise: float, generator: torch.Generator
) -> Tables:
    """Mix in a share of the uninformed model, so that no weight is stuck at 0, and jitter the logits."""
    uninformed = likelihood.uninformed(tables.num_states, tied=tables.tied)
    mixed = (own.lerp(base, share) for own, base in zip(tables, uninformed, strict=True))
    # The factors' logits add up, so they share the noise.
    shared = noise * len(tables.emission) ** -0.5
    pairs = zip(mixed, (noise, shared, noise, shared), strict=True)
    return Tables(
        *(own * (scale * torch.randn(own.shape, generator=generator)).exp() for own, scale in pairs)
    ).normalised()


def tied(likelihood: Likelihood, tables: Tables) -> Tables:
    """With each state showing, after any action, what it shows on the whole."""
    counts, _ = likelihood.expected_counts(tables)
    together = counts._replace(emission=counts.emission.sum(dim=1, keepdim=True))
    return tables._replace(emission=likelihood.estimate(together).emission)
