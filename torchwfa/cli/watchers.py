"""Lightning's loggers and callbacks, from the configuration."""

import dataclasses
import inspect
from pathlib import Path
from typing import Any

from hydra.utils import get_class, instantiate

from torchwfa.cli.schema import Trainer
from torchwfa.learning.settings import Settings


def with_watchers(settings: Settings, trainer: Trainer, folder: Path) -> Settings:
    return dataclasses.replace(
        settings,
        loggers=[_made("logger", own, folder) for own in _listed(trainer.logger)],
        callbacks=[_made("callbacks", own, folder) for own in _listed(trainer.callbacks)],
    )


def _listed(given: Any) -> list[Any]:
    """One, a list of them, or a dict of them by any names."""
    if isinstance(given, dict) and "_target_" not in given:
        return list(given.values())
    return given if isinstance(given, list) else [given] if given else []


def _made(key: str, given: Any, folder: Path) -> Any:
    """A name without a dot is one of Lightning's own. By default a logger writes in the run's folder."""
    options = dict(given) if isinstance(given, dict) else {"_target_": given}
    if "." not in (target := str(options.get("_target_"))):
        options["_target_"] = f"pytorch_lightning.{key.removesuffix('s')}s.{target}"
    try:
        if "save_dir" in inspect.signature(get_class(options["_target_"])).parameters:
            options.setdefault("save_dir", str(folder))
        return instantiate(options, _convert_="all")
    except Exception as error:  # the class is the user's choice, and can fail in any way
        raise ValueError(f"trainer.{key}: cannot make {target}: {error.__cause__ or error}") from error
