"""report.html: one page, with nothing to fetch."""

import warnings
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import torch

from torchwfa.checks import check_seed
from torchwfa.data.encoding import check_trajectories, split_of
from torchwfa.data.names import counted
from torchwfa.data.trajectories import Trajectories
from torchwfa.evaluation.simulation import Evaluation
from torchwfa.policies.agent import Agent, check_agent
from torchwfa.report.markup import Markup, table, tag
from torchwfa.report.run import Run
from torchwfa.report.section_choice import choice
from torchwfa.report.section_console import console, script_hash
from torchwfa.report.section_coverage import coverage
from torchwfa.report.section_model import held_out_fit, learning_curves, spectrum
from torchwfa.report.section_policy import policy
from torchwfa.report.section_states import states
from torchwfa.report.section_worth import verdict_card, worth
from torchwfa.report.verdict import curve_metrics, evaluation_metrics, verdict
from torchwfa.storage import PathLike, atomic_write

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src"


def write_report(
    agent: Agent,
    path: PathLike,
    *,
    data: Trajectories | None = None,
    seed: int = 0,
    evaluation: Evaluation | None = None,
    title: str = "A torchwfa policy",
) -> None:
    """Write one self-contained HTML page on an agent, with the verdict first.

    Args:
        data, seed: those that `fit` was given. They add the Hankel spectrum and the held-out fit.
        evaluation: what `evaluate` returned, where there is a simulator.
    """
    run = Run(check_agent(agent), title, {})
    if data is not None:
        check_trajectories(data)
        if (learned := agent._as_learned(data)) is None:
            raise ValueError(
                "data has other actions, readings or bins than the agent; give what fit was given"
            )
        run.split = split_of(learned, torch.Generator().manual_seed(check_seed(seed)))
        run.metrics |= {"steps": data.num_steps, "episodes": data.num_episodes}
    if evaluation is not None:
        run.metrics |= evaluation_metrics(evaluation)
    elif agent.curve:
        run.metrics |= curve_metrics(agent)
    write_page(run, path)


def write_page(run: Run, path: PathLike) -> None:
    def of_the_plan(make: Callable[[Run], Any], subject: str) -> Any:
        return _part(make, run, subject) if run.agent._planned is run.agent else None

    sections = {
        "worth": ("What it is worth", _part(worth, run, "The returns")),
        "choice": ("How it was chosen", _part(choice, run, "The choice")),
        "policy": ("What the policy does", of_the_plan(policy, "The graph")),
        "ask": ("Ask the policy", of_the_plan(console, "The questions")),
        "states": ("What the states mean", of_the_plan(states, "The states")),
        "coverage": ("What the log covers", of_the_plan(coverage, "Coverage")),
        "fit": ("How well the model predicts", of_the_plan(held_out_fit, "The held-out fit")),
        "assumptions": ("What the estimate assumes", _assumptions(run)),
        "files": ("Files", _files(run)),
    }
    sections = {key: own for key, own in sections.items() if own[1] is not None}
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=f"{_POLICY} {script_hash()}"),
        tag("link", rel="icon", href="data:,"),
        tag("title", run.title),
        tag("style", Markup(files("torchwfa.report").joinpath("style.css").read_text(encoding="utf-8"))),
    ]
    body = [
        verdict_card(run),
        _warnings(run),
        tag("p.note", _facts(run)),
        tag("nav", (tag("a", heading, href=f"#{key}") for key, (heading, _) in sections.items())),
        (tag("section", tag("h2", heading), content, id=key) for key, (heading, content) in sections.items()),
        tag(
            "details.specialists",
            tag("summary", "For specialists: how it was learned"),
            tag(
                "div.pair",
                _part(spectrum, run, "The Hankel spectrum"),
                _part(learning_curves, run, "A learning curve"),
            ),
            id="learning",
        ),
    ]
    whole = tag("html", tag("head", head), tag("body", tag("main", body)), lang="en")
    with atomic_write(path) as file:
        file.write(f"<!doctype html>\n{whole}\n".encode())


def _part(make: Callable[[Run], Any], run: Run, subject: str) -> Any:
    """A part that fails does not cost the reader the others. A ValueError says why one does not apply."""
    try:
        return make(run)
    except ValueError as error:
        return tag("p.note", f"{subject} cannot be shown: {error}.")
    except Exception as error:
        warnings.warn(f"part of the report failed ({subject.lower()}): {error!r}", stacklevel=4)
        return tag("p.note", f"{subject} cannot be shown, through a fault in torchwfa: {error!r}.")


def _warnings(run: Run) -> Markup | None:
    own = run.agent.estimate.warnings if run.agent.estimate else ()
    said = verdict(run.metrics, run.agent.estimate, run.units).detail
    texts = dict.fromkeys([*own, *run.metrics.get("warnings", ())])
    items = [tag("li", _sentence(text)) for text in texts if text != said]
    if not items:
        return None
    return tag(
        "div.callout.unsure", tag("h2", counted(len(items), "warning")), tag("ul", items), id="warnings"
    )


def _assumptions(run: Run) -> Markup | None:
    estimate = run.agent.estimate
    return estimate and tag("ul", (tag("li", _sentence(text)) for text in estimate.assumptions))


def _files(run: Run) -> Markup | None:
    skipped = run.metrics.get("not_exported", {})
    rows: list[Any] = [(tag("a", name, href=name), purpose) for name, purpose in run.files.items()]
    for why in dict.fromkeys(skipped.values()):
        rows.append(([tag("div", name) for name in skipped if skipped[name] == why], f"not written: {why}"))
    advice = tag(
        "p.note", "A run keeps to what is quick. ", tag("code", "torchwfa export agent.pt"), " tries harder."
    )
    return (
        tag("div.files", table(("File", "What it is"), rows), advice if skipped else None) if rows else None
    )


def _facts(run: Run) -> str:
    metrics, facts = run.metrics, [run.title]
    if "steps" in metrics:
        facts.append(f"{counted(metrics['steps'], 'step')} in {counted(metrics['episodes'], 'episode')}")
    facts += [run.agent._names.describe(), counted(run.agent.num_states, "state")]
    return " · ".join(facts)


def _sentence(text: str) -> str:
    """A first word that may be a file's or a column's name keeps its case."""
    first = text.split(" ", 1)[0]
    text = text[:1].upper() + text[1:] if first in ("the", "a", "an", "this", "no", "only", "every") else text
    return text if text.endswith((".", "?", "!")) else f"{text}."
