"""The page's evidence on the model: its held-out fit, the Hankel spectrum, and learning curves."""

from typing import Any

import numpy as np

from torchwfa.data.names import counted
from torchwfa.data.strings import Split
from torchwfa.report import charts
from torchwfa.report.held_out import Replay, reading_scores, replay
from torchwfa.report.markup import Markup, tag
from torchwfa.report.run import Run
from torchwfa.report.words import sensor_label
from torchwfa.spectral.start import brief_spectrum

_HELD_OUT_STEPS, _MOST_SENSORS, _GROUPS = 10_000, 6, 8


def held_out_fit(run: Run) -> Any:
    alphabet, train, held_out = _split(run)
    if held_out.symbols.equal(train.symbols):
        raise ValueError("the log is too small to hold any of it back")
    steps = replay(agent := run.agent._on_symbols, alphabet, held_out, _HELD_OUT_STEPS)
    scores = reading_scores(agent, steps, alphabet, train)
    rows = []
    for sensor in sorted(scores, key=lambda j: -abs(np.log(scores[j][0] / scores[j][1])))[:_MOST_SENSORS]:
        rows.append((tag("b", sensor_label(agent._names, sensor)), scores[sensor][0], "c0"))
        rows.append((tag("small", "a plain guess"), scores[sensor][1], "grey"))
    caption = (
        "The probability that the model gave, typically, to the reading that came next. A plain guess "
        "knows the action, but nothing of the past. Noisy readings keep both well below 100%."
    )
    if len(scores) > _MOST_SENSORS:
        caption += f" Shown: the {_MOST_SENSORS} of {len(scores)} sensors where the two differ most."
    guide = (
        f"These are {counted(len(steps.action), 'step')} from episodes that were held back while the model "
        "was trained. They helped to choose its size and when to stop, so the test is a little kind."
    )
    readings = _figure("Next readings", charts.bars(rows), caption)
    return tag("p", guide), tag("div.pair", readings, _calibration(run, steps))


def _calibration(run: Run, steps: Replay) -> Markup:
    units, rewards = run.units, run.agent._rewards
    expected = units.sign * (steps.belief * rewards.T[steps.action]).sum(axis=1)
    paid = units.sign * steps.reward
    # Even in range, not in number, so that rare large amounts get dots of their own.
    group = np.digitize(expected, np.linspace(expected.min(), expected.max(), 2 * _GROUPS + 1)[1:-1])
    members = [group == own for own in np.unique(group)]
    members = [own for own in members if own.sum() >= 5] or [group >= 0]
    x, y, error = np.array(
        [(expected[own].mean(), paid[own].mean(), 2 * paid[own].std() / own.sum() ** 0.5) for own in members]
    ).T
    every = np.r_[x, y - error, y + error]
    plot = charts.Plot(every, every, f"Predicted {units.step}", f"Actual {units.step}")
    plot.line([every.min(), every.max()], [every.min(), every.max()], "guide")
    plot.dots(x, y, error)
    caption = "Steps with a similar prediction share a dot. In a good model, most of the bars reach the line."
    return _figure(f"{units.step.capitalize()}s", plot.svg(), caption)


def spectrum(run: Run) -> Markup:
    alphabet, train, _ = _split(run)
    own, steps = brief_spectrum(alphabet, train)
    values, rank = own.svd.D, np.arange(1, len(own.svd.D) + 1)
    count = int((values > own.noise).sum())
    plot = charts.Plot([0, len(values)], [0, own.noise, *values], "Pattern", "Singular value", whole_x=True)
    plot.line([0, len(values)], [own.noise] * 2, "guide")
    plot.dots(rank[:count], values[:count])
    plot.dots(rank[count:], values[count:], kind="point.faint")
    above = f"{count} or more" if count == len(values) else count
    caption = (
        f"Each dot is a pattern that links the recent past to the near future, in {counted(steps, 'step')}. "
        f"Chance alone reaches the dashed line. The number above it, {above}, is a first guess at the number "
        "of states, to which the habits of whoever chose the actions can add. "
        f"The model has {run.agent.num_states:,}."
    )
    return _figure("The Hankel spectrum", plot.svg(), caption)


def learning_curves(run: Run) -> list[Markup]:
    figures, units = [], run.units
    if measured := [(own.steps, own.mean, own.stderr) for own in run.agent.curve if own.mean is not None]:
        x, y, error = np.array(measured).T * [[1], [units.sign], [2]]
        plot = charts.Plot(
            x, np.r_[y - error, y + error], "Steps learned from", units.total.capitalize(), whole_x=True
        )
        plot.line(x, y)
        plot.dots(x, y, error)
        caption = "What each round's policy did in the simulator. The first dot is acting at random."
        figures.append(_figure("Learning curve: rounds", plot.svg(), caption))
    if run.tried:
        x, y = np.array(sorted(run.tried.items())).T
        plot = charts.Plot(np.r_[0, x], np.r_[y, 1.02 * y.min()], "States", "Held-out loss", whole_x=True)
        plot.line(x, y)
        plot.dots(x, y)
        caption = "The error on held-back episodes of the best model found of each size; lower is better."
        figures.append(_figure("Learning curve: states", plot.svg(), caption))
    if (finite := np.isfinite(run.losses)).any():
        x, y = np.flatnonzero(finite), np.array(run.losses)[finite]
        # A wide enough scale that noise does not look like a trend.
        plot = charts.Plot(x, np.r_[y, 1.02 * y.min()], "Epoch", "Held-out loss", whole_x=True)
        plot.line(x, y)
        plot.dots(x, y, kind="point.faint")
        plot.dots(x[x == run.kept], y[x == run.kept])
        caption = (
            "The error on held-back episodes while the model was polished; lower is better. The dark dot "
            "was kept. If that is the first, the earlier stages had left no clear gain."
        )
        figures.append(_figure("Learning curve: fine-tuning", plot.svg(), caption))
    if not figures:
        raise ValueError("none was recorded; the command records one for a log, and `learn` for its rounds")
    return figures


def _split(run: Run) -> Split:
    if run.split is None:
        raise ValueError("it needs the log")
    return run.split


def _figure(title: str, body: Markup, caption: str) -> Markup:
    return tag("figure", tag("h3", title), body, tag("figcaption", caption))
