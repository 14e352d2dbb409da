"""The Tiger problem (Cassandra, Kaelbling and Littman, 1994)."""

import numpy as np

from torchwfa.envs.pomdp import POMDP


def tiger() -> POMDP:
    """A tiger waits behind one of two doors, and a prize behind the other.

    Listening costs 1 and is right 85% of the time. Opening a door pays 10 or −100, and starts afresh.
    """
    sides = ("tiger-left", "tiger-right")
    either = np.full((2, 2), 0.5)
    hearing = np.array([[0.85, 0.15], [0.15, 0.85]])
    return POMDP(
        start=[0.5, 0.5],
        T=np.stack([np.eye(2), either, either], axis=1),
        O=np.stack([hearing, either, either], axis=1),
        R=[[-1, -100, 10], [-1, 10, -100]],
        discount=0.95,
        states=sides,
        actions=("listen", "open-left", "open-right"),
        observations=sides,
    )
