"""run.json: what a run was asked to do, and with which versions. Its place says whether the run finished."""

import dataclasses
import hashlib
import json
import platform
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from traceback import format_exc
from typing import Any

import torch

from torchwfa import storage
from torchwfa.cli.schema import Config
from torchwfa.data.stream import Data, sample_of
from torchwfa.learning.progress import SUBFOLDER

RECORD, FAULT = "run.json", "error.txt"
_PACKAGES = (
    "torchwfa",
    "torch",
    "pytorch-lightning",
    "numpy",
    "numba",
    "scipy",
    "pandas",
    "gymnasium",
    "hydra-core",
)


def to_resume(folder: Path) -> dict[str, Any]:
    if (record := _latest(folder)) is None:
        sweep = ". To resume a sweep, add resume= to its whole command" * (folder / "multirun.yaml").exists()
        raise ValueError(f"there is no run to resume in {folder}{sweep}")
    return record


def config_in(record: dict[str, Any]) -> dict[str, Any]:
    """For `resume=FOLDER` with no other key."""
    config = record["config"]
    named = (
        ":" in str(config["env"].get("id")) or config["trainer"]["logger"] or config["trainer"]["callbacks"]
    )
    if named or "${" in json.dumps(config):
        raise ValueError(
            f"the run's config names code to import, which a stored file may not do. {_command(record)}"
        )
    return config


def finished(folder: Path, config: Config) -> bool:
    """Whether a run that is to be resumed has nothing left to do. Refuses to resume with another config."""
    if (record := _latest(folder)) is None:
        return False
    under_way = (folder / SUBFOLDER / RECORD).exists()
    # The default was 20 up to format version 3, and a run of that time goes on with it.
    if (
        record["version"] <= 3
        and (under_way or config.resume is not None)
        and config.trainer.max_epochs is None
    ):
        config.trainer.max_epochs = 20
    if changes := _changes(record["config"], _plain(config)):
        # Without resume=, a folder is simply used again, unless that would lose a killed run's work.
        at_stake = under_way and any((folder / SUBFOLDER).glob("*.pt")) and not (folder / FAULT).exists()
        if config.resume is not None or at_stake:
            afresh = "leave out resume=" if config.resume is not None else f"delete {folder / SUBFOLDER}"
            raise ValueError(
                f"the run in {folder} has another config: {'; '.join(changes)}. {_command(record)}"
                f"\nTo start afresh, {afresh}"
            )
        shutil.rmtree(folder / SUBFOLDER, ignore_errors=True)
    return config.resume is not None and not under_way


@contextmanager
def recorded(folder: Path, config: Config, arguments: Sequence[str]) -> Iterator[None]:
    """The record lies among the stages until the run is done, so that earlier results keep their own."""
    stages = folder / SUBFOLDER
    if not (stages / RECORD).exists():
        for stale in stages.glob("*.pt"):
            stale.unlink()
        own = {"arguments": list(arguments), "config": _plain(config), "versions": _versions()}
        storage.write_text(stages / RECORD, json.dumps(storage.stamped("run") | own, indent=2) + "\n")
    for litter in (folder / FAULT, *folder.glob(storage.PARTIAL)):
        litter.unlink(missing_ok=True)
    try:
        yield
    except Exception:
        with suppress(OSError):
            storage.write_text(folder / FAULT, format_exc())
        raise
    (stages / RECORD).replace(folder / RECORD)
    shutil.rmtree(stages)


def digest_of(data: Data) -> str:
    names = data._names.to_stored()
    for key in (
        "lone_sensor",
        "gauges",
        "ranges",
        "columns",
    ):  # runs of the first release lack them, and must resume
        del names[key]
    own, digest = sample_of(data), hashlib.sha256(repr((data.num_steps, names)).encode())
    for array in (
        own.action,
        own.observation,
        own.reward,
        own.lengths,
        own.first_observation,
        own.terminated,
    ):
        digest.update(array.ravel().data)
    return digest.hexdigest()


def _latest(folder: Path) -> dict[str, Any] | None:
    for path in (folder / SUBFOLDER / RECORD, folder / RECORD):
        if path.is_file():
            try:
                return storage.check_stamp(json.loads(path.read_bytes()), str(path), "run")
            except (json.JSONDecodeError, UnicodeDecodeError) as error:
                raise ValueError(f"{path} is damaged or cut short: {error}") from None
    return None


def _command(record: dict[str, Any]) -> str:
    return (
        f"To resume it, add resume= to its own arguments: {shlex.join(record['arguments']) or 'it had none'}"
    )


def _plain(config: Config) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(dataclasses.replace(config, resume=None)), default=str))


def _changes(old: Any, new: Any, key: str = "") -> list[str]:
    """A key that an earlier release did not have is no change."""
    if isinstance(old, dict) and isinstance(new, dict) and key.count(".") < 2:
        if old.get("name") != new.get("name"):
            return _changes(old.get("name"), new.get("name"), key)
        return [
            change for own in old if own in new for change in _changes(old[own], new[own], f"{key}.{own}")
        ]
    return [] if old == new else [f"{key[1:]} was {json.dumps(old)}, and is now {json.dumps(new)}"]


def _versions() -> dict[str, Any]:
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found | {"threads": torch.get_num_threads()}
