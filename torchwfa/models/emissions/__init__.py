"""The families of emissions. Each file holds one, and gives it its name."""

import pkgutil
from importlib import import_module

from torchwfa.checks import check_choice
from torchwfa.models.emission import Emission

FAMILIES = tuple(module.name for module in pkgutil.iter_modules(__path__))


def family_named(name: str) -> type[Emission]:
    check_choice("the emission", name, FAMILIES)
    module = import_module(f"{__name__}.{name}")
    members = (member for member in vars(module).values() if isinstance(member, type))
    return next(kind for kind in members if issubclass(kind, Emission) and kind.__module__ == module.__name__)


def name_of(emission: Emission) -> str:
    return type(emission).__module__.rpartition(".")[2]
