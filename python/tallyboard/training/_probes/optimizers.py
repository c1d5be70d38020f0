"""The optimizers of a Monitor, which may be replaced while it runs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tallyboard._errors import OnceWarner
from tallyboard.training._loop.rates import LaterRates
from tallyboard.training._probes import deepspeed_tensors
from tallyboard.training._probes.deepspeed_updates import DeepSpeedProbe
from tallyboard.training._probes.parameters import Parameters
from tallyboard.training._probes.recorder import Recorder
from tallyboard.training._probes.updates import UpdateProbe
from tallyboard.training._topics import NOTHING, Topics


class Optimizers:
    """A probe for each optimizer. `given` is one, a list, or a function that returns either."""

    def __init__(
        self,
        given: Any,
        parameters: Parameters,
        recorder: Recorder | None,
        notes_rates: bool,
        warner: OnceWarner,
    ) -> None:
        self._given, self._parameters, self._recorder = given, parameters, recorder
        self._notes_rates, self._warner = notes_rates, warner
        self.may_change = is_function(given) or isinstance(given, list)
        self._armed: tuple[Topics, int | None] = NOTHING, None
        self._followed: list[Any] = []
        self.probes: list[UpdateProbe] = []
        for each in current_optimizers(given):
            _unwrapped(each)

    def follow(self) -> None:
        """Moves the hooks to the optimizers that are in use now."""
        if (current := current_optimizers(self._given)) == self._followed:
            return
        old = {id(probe.optimizer): probe for probe in self.probes}
        optimizers = [_unwrapped(each) for each in current]
        self._followed = current
        self.probes = [
            old.pop(id(each)) if id(each) in old else self._new_probe(each) for each in optimizers
        ]
        for probe in self.probes:
            probe.is_alone = len(self.probes) == 1
            probe.overdue = probe.overdue.union(*(gone.overdue for gone in old.values()))
        for probe in old.values():
            probe.close()
        self.arm(*self._armed)

    def arm(self, expected: Topics, step: int | None) -> None:
        """Adds the hooks for what is expected or overdue, and removes the others."""
        self._armed = expected, step
        for probe in self.probes:
            probe.arm(expected, step)

    @property
    def overdue(self) -> Topics:
        """What was due while an optimizer did not step."""
        return NOTHING.union(*(probe.overdue for probe in self.probes))

    @property
    def have_updates(self) -> bool:
        """Whether a step has been seen that no report has taken yet."""
        return any(probe.has_update for probe in self.probes)

    @property
    def are_deepspeeds(self) -> bool:
        """Whether the probes are those of DeepSpeed's wrapper."""
        return any(isinstance(probe, DeepSpeedProbe) for probe in self.probes)

    def stepped_unseen(self, probe: UpdateProbe) -> bool:
        """Whether its weights have changed unseen, and no other optimizer can have done that."""
        if not probe.stepped_unseen():
            return False
        others = (p for other in self.probes if other is not probe for p in other.own_parameters())
        return {*map(id, probe.own_parameters())}.isdisjoint(map(id, others))

    def unwrapped(self) -> list[Any]:
        """The optimizers that are followed, without their trainers' wrappers."""
        return [probe.optimizer for probe in self.probes]

    def with_first_groups(self) -> Iterator[tuple[UpdateProbe, int]]:
        """Each probe, with the number of its first parameter group among those of all."""
        first = 0
        for probe in self.probes:
            yield probe, first
            first += len(probe.optimizer.param_groups)

    def take_rates(self) -> LaterRates:
        """The rates that were used since the last call. Runs at every step."""
        used = None
        for probe in self.probes:
            if (rates := probe.used_rates) is not None:
                used, probe.used_rates = used or {}, None
                used[probe] = rates
        return None if used is None else partial(_numbered, self.probes, used)

    def close(self) -> None:
        """Removes the hooks."""
        for probe in self.probes:
            probe.close()
        self.probes, self.may_change = [], False

    def _new_probe(self, optimizer: Any) -> UpdateProbe:
        probe: UpdateProbe
        if deepspeed_tensors.is_optimizer(optimizer):
            has_recorder = self._recorder is not None
            probe = DeepSpeedProbe(optimizer, self._parameters, has_recorder, self._warner)
        else:
            probe = UpdateProbe(optimizer, self._parameters, self._recorder)
        if self._notes_rates:
            probe.note_rates()
        return probe


def _unwrapped(optimizer: Any) -> Any:
    """The optimizer without a trainer's wrapper. Raises if it is none."""
    if deepspeed_tensors.is_optimizer(optimizer):  # The one inside it sees only flat partitions.
        return optimizer
    inner = getattr(optimizer, "optimizer", optimizer)
    if not (hasattr(inner, "param_groups") and hasattr(inner, "step")):
        kind = type(optimizer).__name__
        raise TypeError(f"an optimizer with step() and param_groups is expected, not {kind}")
    return inner


def _numbered(probes: list[UpdateProbe], used: dict[UpdateProbe, list[Any]]) -> dict[int, float]:
    groups = (used.get(each) or [None] * len(each.optimizer.param_groups) for each in probes)
    rates = (rate for each in groups for rate in each)
    return {group: float(rate) for group, rate in enumerate(rates) if rate is not None}


def is_function(given: Any) -> bool:
    """Whether what was given as the optimizer is a function that returns the current ones."""
    return callable(given) and not hasattr(given, "param_groups")


def current_optimizers(given: Any) -> list[Any]:
    """What was given as the optimizer, as a list of those that are in use now."""
    given = given() if is_function(given) else given
    several = given if isinstance(given, (list, tuple)) else [given]
    return [each for each in several if each is not None]
