"""What a log says that a policy is worth."""

from __future__ import annotations

from typing import Any, NamedTuple


class Interval(NamedTuple):
    """A best guess at a discounted return, and a 90% interval around it."""

    value: float
    low: float
    high: float


class Coverage(NamedTuple):
    """How well the log supports the policy."""

    visits: list[list[float]]
    """[states][actions]: the logged steps behind each."""
    use: list[list[float]]
    """[states][actions]: the policy's discounted share of steps; they sum to 1."""
    supported: list[list[bool]]
    """[states][actions]: whether the log says enough about each."""


class Estimate(NamedTuple):
    """The policy's true discounted return, judged from the log alone: `value`, within `low` to `high`."""

    value: float
    low: float
    high: float
    logger: Interval
    """The return of the policy that made the log."""
    gain: Interval
    """The policy's return less the logger's."""
    coverage: Coverage
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def established(self) -> bool:
        """Whether the log shows that the policy beats the logger."""
        return self.gain.low > 0

    def to_stored(self) -> dict[str, Any]:
        """Plain values, which JSON can hold too."""
        return {
            name: part._asdict() if isinstance(part, Interval | Coverage) else part
            for name, part in self._asdict().items()
        }

    @staticmethod
    def from_stored(stored: dict[str, Any]) -> Estimate:
        nested = {"logger": Interval, "gain": Interval, "coverage": Coverage}
        return Estimate(**stored | {name: kind(**stored[name]) for name, kind in nested.items()})
