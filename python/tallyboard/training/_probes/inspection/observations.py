"""Where the hooks put what they see, and what keeps their failures from the training run."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor

from tallyboard._histogram.readings import Reading
from tallyboard.training._checks.mistakes.facts import Inspection, Later
from tallyboard.training._probes.unobserved import unobserved

_Arguments = ParamSpec("_Arguments")
_Probe = TypeVar("_Probe", bound="Probe")


class Observations:
    """The inspection that is being filled, and its numbers that are still on a device."""

    def __init__(self) -> None:
        self.inspection = Inspection()
        self.readings: list[Reading] = []
        self.is_stopped = False
        self.failure: Exception | None = None

    def later(self, number: Any) -> Later:
        """What gives the number as it is now. Never waits for a device."""
        if not isinstance(number, Tensor) or number.is_cpu:
            return partial(float, float(number))
        if number.is_meta:
            return lambda: math.nan
        self.readings.append(reading := Reading.of_copy(number))
        return lambda: reading.values()[0]


class Probe:
    """Something with hooks that fill `Observations`."""

    _seen: Observations


def guarded(
    hook: Callable[Concatenate[_Probe, _Arguments], None],
) -> Callable[Concatenate[_Probe, _Arguments], None]:
    """Runs a probe's method unobserved. An exception stops the inspections, and not the run."""

    @wraps(hook)
    def run(probe: _Probe, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        if (seen := probe._seen).is_stopped:
            return
        try:
            unobserved(partial(hook, probe, *args, **kwargs))
        except Exception as error:
            seen.is_stopped, seen.failure = True, error

    return run
