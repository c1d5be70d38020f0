"""The learning rates around a report, which are logged if one of its metrics spikes."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

# Gives the rate of each parameter group. Most steps never need the answer. None if no optimizer
# stepped.
LaterRates: TypeAlias = Callable[[], dict[int, float]] | None


class Origin(NamedTuple):
    """The step of a metric and the step before it, whose update may have caused a spike."""

    step: int
    rates: LaterRates
    previous_step: int | None
    previous_rates: LaterRates
