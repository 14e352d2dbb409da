"""Our environments' Gymnasium ids. Nothing is built, or imported, until one is made."""

import gymnasium

_SOURCES = {"Tiger": "tiger", "Gridworld": "gridworld", "PocMan": "pocman", "POMDP": "read_pomdp"}


def register_ids() -> None:
    for name, source in _SOURCES.items():
        if (full_name := f"torchwfa/{name}-v0") not in gymnasium.registry:
            gymnasium.register(full_name, "torchwfa.envs.gym_export:make", kwargs={"source": source})
