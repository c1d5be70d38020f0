"""The outcome of a comparison, as plain data."""

from dataclasses import dataclass, field
from typing import Any

IDENTICAL, ROUNDING, DIFFERENT = "identical", "rounding", "different"
INPUTS, ACTIVATIONS, GRADIENTS, WEIGHTS = "inputs", "activations", "gradients", "weights"
SCALARS, SETTINGS = "scalars", "settings"


@dataclass(frozen=True)
class Point:
    """One tensor of a step, or one point of a curve, in both runs.

    `error` is the distance between the two over their size: 0 if they are identical, and infinite
    if they have no distance, as with two shapes. `limit` is the most that rounding would explain.
    """

    step: int
    kind: str
    name: str
    # The same in words, such as "output of blocks.3".
    label: str
    error: float
    limit: float
    # What else there is to see, such as the two shapes or the two values.
    remark: str = ""


@dataclass(frozen=True)
class Setting:
    """A setting with two values, and the first step that shows it."""

    name: str
    a: Any
    b: Any
    step: int | None = None


@dataclass
class Comparison:
    """A verdict with its evidence. docs/reference/commands.md describes the fields."""

    verdict: str = IDENTICAL
    # The first real change, or else the first difference of any size.
    step: int | None = None
    kind: str | None = None
    name: str | None = None
    run: str | None = None
    # The tensors of `step` in the order of computation, or the curve around `step`.
    points: list[Point] = field(default_factory=list)
    # Which of them `name` is.
    index: int | None = None
    # The limit, if `--rtol` or `--exact` has set it.
    given_limit: float | None = None
    # Other tags that part at the same step.
    also: list[str] = field(default_factory=list)
    settings: list[Setting] = field(default_factory=list)
    # The names of those that really differ.
    inputs: list[str] = field(default_factory=list)
    starting_weights: list[str] = field(default_factory=list)
    # For each kind, the largest error that would have passed as rounding at `step`.
    could_hide: dict[str, float] = field(default_factory=dict)
    # The same for the later steps with fingerprints, up to the drift.
    could_hide_later: dict[str, float] = field(default_factory=dict)
    # From this step on, the runs are too far apart for a bug to stand out.
    drift_step: int | None = None
    # The layers, parameters and tags that only one run has.
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    # These three are sentences.
    compared: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)

    @property
    def point(self) -> Point | None:
        """The tensor or the point that is named."""
        return None if self.index is None else self.points[self.index]

    def blame(self, verdict: str, points: list[Point], index: int) -> None:
        """Gives the verdict, and names one of the points."""
        self.verdict, self.points, self.index = verdict, points, index
        self.step, self.kind, self.name = points[index].step, points[index].kind, points[index].name
