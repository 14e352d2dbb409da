"""What a run leaves beside its agent. No fault here may cost the user the run."""

import json
import logging
import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchwfa.report.exports import FILES, QUICK, purpose, write_exports
from torchwfa.report.page import write_page
from torchwfa.report.run import Metrics, Run
from torchwfa.report.verdict import judged
from torchwfa.storage import write_text

log = logging.getLogger(__name__)

_VECTORS = {"policy.alpha", "policy.pg"}  # which no effort lets hold rules or a horizon


@contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Keep the text of each warning, as well as showing it. Each run of a sweep gets its own."""
    noted: list[str] = []
    with warnings.catch_warnings():
        show = warnings.showwarning

        def note(message: Warning | str, category: type[Warning], *where: Any) -> None:
            if str(message) not in noted:
                show(message, category, *where)
                if not issubclass(category, DeprecationWarning | FutureWarning):  # those are for programmers
                    noted.append(str(message))

        warnings.showwarning = note  # type: ignore[assignment]
        yield noted


def hand_over(run: Run, folder: Path, *, export: bool, report: bool) -> None:
    for text in run.agent.estimate.warnings if run.agent.estimate else ():
        warnings.warn(text, stacklevel=1)
    run.files = {"agent.pt": "the agent, for torchwfa.load and torchwfa act", "metrics.json": "the figures"}
    if "controller" in run.metrics:
        run.files |= {
            "controller.pt": "the small controller, as an agent",
            "controller.txt": "the same, to read",
        }
    run.metrics["files"] = list(run.files)
    if export:
        with _surviving("the exports"):
            _export(run, folder)
    if report:
        with _surviving("report.html"):
            write_page(run, folder / "report.html")
            run.metrics["files"].append("report.html")


def write_metrics(run: Run, folder: Path) -> Metrics:
    metrics = judged(run.metrics, run.agent)
    write_text(folder / "metrics.json", json.dumps(metrics, indent=2, allow_nan=False) + "\n")
    return metrics


def read_metrics(folder: Path) -> Metrics:
    return json.loads((folder / "metrics.json").read_bytes())


def _export(run: Run, folder: Path) -> None:
    try:
        rollouts = run.rollouts
    except ValueError as error:
        skipped, hopeful = dict.fromkeys(FILES, str(error)), False
    else:
        written, skipped = write_exports(rollouts, folder, QUICK)
        run.files |= {name: purpose(name, run.agent) for name in written}
        run.metrics["files"] += written
        hopeful = bool(skipped.keys() - (_VECTORS if run.agent.rules or run.agent.horizon else set()))
    run.metrics["not_exported"] = skipped
    for why in dict.fromkeys(skipped.values()):
        log.info("Did not write %s: %s", ", ".join(name for name in skipped if skipped[name] == why), why)
    if hopeful:
        log.info(
            "A run keeps to what is quick. This tries harder: torchwfa export %s", shlex.quote(str(folder))
        )


@contextmanager
def _surviving(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.warn(f"{subject} could not be written, but the agent is saved: {error!r}", stacklevel=1)
