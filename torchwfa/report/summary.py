"""A run's metrics, as a few lines for the terminal."""

from pathlib import Path
from typing import Any

_BAR_WIDTH = 30


def summary(metrics: dict[str, Any], folder: Path) -> str:
    if "return_mean" in metrics:
        rows = {"Return": f"{metrics['return_mean']:.4g} ± {metrics['return_stderr']:.2g} (standard error)"}
    else:
        rows = {
            "Model's value": f"{metrics['model_value']:.4g} (not measured: a model flatters its own policy)"
        }
    if "random_return" in metrics:
        rows["Random policy"] = f"{metrics['random_return']:.4g}"
    if "controller" in metrics:
        own = metrics["controller"]
        measured = f", return {own['return_mean']:.4g}" if "return_mean" in own else ""
        rows["Controller"] = f"{own['nodes']} nodes, model's value {own['model_value']:.4g}{measured}"
    stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in metrics["seconds"].items())
    rows |= {
        "States": str(metrics["states"]),
        "Seconds": f"{metrics['total_seconds']:.1f} ({stages})",
        "Saved in": str(folder),
    }
    lines = [*_curve(metrics.get("curve", [])), "", *(f"{name:<15}{text}" for name, text in rows.items()), ""]
    return "\n".join(lines)


def _curve(rounds: list[dict[str, Any]]) -> list[str]:
    if not (measured := [own for own in rounds if own["mean"] is not None]):
        return []
    low, high = (extreme(own["mean"] for own in measured) for extreme in (min, max))
    return ["", f"{'Steps':>10}{'States':>8}{'Return':>11}"] + [
        f"{own['steps']:>10,}{own['states'] or '':>8}{own['mean']:>11.4g} ± {own['stderr']:<8.2g}"
        + "#" * round(_BAR_WIDTH * (own["mean"] - low) / (high - low or 1))
        for own in measured
    ]
