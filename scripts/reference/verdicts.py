"""The rule that turns a measured effect into a verdict. docs/papers.md states it."""

from dataclasses import dataclass

HOLDS, SMALLER, FAILS, UNTESTABLE = "Holds", "Holds, but smaller", "Does not hold", "Not testable here"


@dataclass(frozen=True)
class Effect:
    """In points, with the half-width of its 95% interval over images."""

    size: float
    half_width: float

    @property
    def low(self) -> float:
        return self.size - self.half_width

    @property
    def high(self) -> float:
        return self.size + self.half_width


def of_a_gain(effect: Effect, published: float, responds: bool) -> str:
    """For a claim that the effect is positive. `responds`: the model is shown to respond to this kind of change."""
    if effect.low > 0:
        return SMALLER if effect.high < published else HOLDS
    return FAILS if responds and effect.high < published else UNTESTABLE


def of_no_loss(effect: Effect, most_published: float, responds: bool) -> str:
    """For a claim that a loss is slight. A model that ignores the change would pass without showing anything."""
    if responds and effect.low > most_published:
        return FAILS
    return HOLDS if responds and effect.high <= most_published else UNTESTABLE
