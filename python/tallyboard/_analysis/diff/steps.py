"""Walks through the fingerprinted steps of several runs side by side, one step in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tallyboard._snapshot.fingerprints import STARTING_WEIGHTS, Fingerprint, FingerprintedStep
from tallyboard._snapshot.rows import WEIGHTS


@dataclass
class StepRange:
    """Some steps, of which only the ends are kept."""

    count: int = 0
    first: int = 0
    last: int = 0

    def add(self, first: int, last: int, count: int = 1) -> None:
        """Adds `count` steps that run from `first` to `last`."""
        self.first = min(self.first, first) if self.count else first
        self.last = max(self.last, last) if self.count else last
        self.count += count

    def listed(self) -> str:
        """As `str`, but it shows if there are gaps. Each step must have been added once."""
        if self.count == self.last - self.first + 1:
            return str(self)
        return f"steps {self.first} and {self.last}" if self.count == 2 else f"among {self}"

    def __str__(self) -> str:
        is_one = self.first == self.last
        return f"step {self.first}" if is_one else f"steps {self.first} to {self.last}"


class Walker:
    """One run at its current step, with the weights that the step began with."""

    def __init__(self, steps: Iterable[FingerprintedStep]) -> None:
        self._steps = iter(steps)
        self.first = self.current = next(self._steps, None)
        self.previous: FingerprintedStep | None = None
        # The steps that the other run lacks.
        self.lone = StepRange()

    def advance(self) -> None:
        """Goes on to the next step."""
        self.previous, self.current = self.current, next(self._steps, None)

    def seek(self, step: int) -> FingerprintedStep | None:
        """Goes on to this step, and returns it if the run has it."""
        while self.current is not None and self.current.step < step:
            self.advance()
        return self.current if self.current is not None and self.current.step == step else None

    def follows(self, earlier: FingerprintedStep | None) -> bool:
        """Whether no update of the weights lies between `earlier` and the current step."""
        if earlier is None or self.current is None:
            return False
        # A loop may count samples or micro-batches, but Adam counts updates.
        then, now = (step.optimizer.get("state/step") or 0 for step in (earlier, self.current))
        is_next_update = isinstance(then, int | float) and now == then + 1
        return is_next_update or self.current.step == earlier.step + 1

    def weights_before(self) -> dict[str, Fingerprint]:
        """By name. Empty if the step before has no fingerprints."""
        if starting := of_kind(self.current, STARTING_WEIGHTS):
            return starting
        return of_kind(self.previous, WEIGHTS) if self.follows(self.previous) else {}


def of_kind(step: FingerprintedStep | None, kind: str) -> dict[str, Fingerprint]:
    """A step's tensors of one kind, by name."""
    return {key.name: t for key, t in step.tensors.items() if key.kind == kind} if step else {}


def common_steps(a: Walker, b: Walker) -> Iterator[tuple[FingerprintedStep, FingerprintedStep]]:
    """Stops both walkers at each step that both runs have, and counts the others."""
    while waiting := [(w.current.step, w) for w in (a, b) if w.current is not None]:
        if a.current is not None and b.current is not None and a.current.step == b.current.step:
            yield a.current, b.current
            a.advance()
            b.advance()
        else:
            step, behind = min(waiting, key=lambda each: each[0])
            behind.lone.add(step, step)
            behind.advance()
