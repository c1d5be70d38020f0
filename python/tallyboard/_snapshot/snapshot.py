"""All that was measured at one step."""

from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from tallyboard import _native
from tallyboard._histogram.value import Histogram
from tallyboard._snapshot.fingerprints import FingerprintedStep
from tallyboard._snapshot.rows import (
    ACTIVATION_GRADIENTS,
    ACTIVATIONS,
    GRADIENTS,
    LOCAL_GRADIENTS,
    WEIGHTS,
    Key,
    Row,
)

# The forward pass, the backward pass, and then the weights that the optimizer has made.
_PHASES = {ACTIVATIONS: 0, ACTIVATION_GRADIENTS: 1, GRADIENTS: 2, LOCAL_GRADIENTS: 2, WEIGHTS: 3}


@dataclass
class Snapshot:
    """A step's rows and numbers. What was not due is empty or None.

    `rows` is in the order of computation, so gradients run from the last parameter to the first.
    """

    step: int
    rows: dict[Key, Row] = field(default_factory=dict)
    metrics: dict[str, float | Histogram] = field(default_factory=dict)
    # Some metrics are read only to be checked.
    unlogged_metrics: set[str] = field(default_factory=set)
    # By the index of the parameter group.
    learning_rates: dict[int, float] = field(default_factory=dict)
    total_gradient_norm: float | None = None
    total_gradient_norm_before_clipping: float | None = None
    # Of all the weights that have an update ratio.
    unchanged_share: float | None = None
    batch_size: int | None = None
    # Changes when a module of the model is added, removed or replaced.
    structure_id: int | None = None
    # The model's first input images, side by side.
    images: NDArray[Any] | None = None
    # Each of these three is a few named numbers.
    speed: dict[str, float] = field(default_factory=dict)
    memory: dict[str, float] = field(default_factory=dict)
    scaler: dict[str, float] = field(default_factory=dict)
    # This step's, and before them any that complete the last step.
    fingerprints: list[FingerprintedStep] = field(default_factory=list)

    def add_rows(self, rows: dict[Key, Row]) -> None:
        """Adds rows behind the others of their kind. A row that is there only has its gaps filled.

        Gaps arise when a step is reported before its optimizer has run.
        """
        both = {key: _joined(self.rows[key], rows[key]) for key in self.rows.keys() & rows.keys()}
        merged = self.rows | rows | both
        phases = [_PHASES[key.kind] for key in merged]
        if phases != sorted(phases):
            merged = dict(sorted(merged.items(), key=lambda item: _PHASES[item[0].kind]))
        self.rows = merged

    def of_kind(self, kind: str) -> list[tuple[Key, Row]]:
        """The rows of one kind."""
        return [item for item in self.rows.items() if item[0].kind == kind]

    def in_model_order(self) -> list[tuple[Key, Row]]:
        """All rows kind by kind, with the gradients in the order of the weights."""
        kinds: dict[str, list[tuple[Key, Row]]] = {kind: [] for kind in _PHASES}
        for item in self.rows.items():
            kinds[item[0].kind].append(item)
        kinds[GRADIENTS].reverse()
        kinds[LOCAL_GRADIENTS].reverse()
        return [item for rows in kinds.values() for item in rows]

    def statistics(self) -> list[tuple[Key, Row, _native.Statistics]]:
        """The rows that have statistics, in the order of computation."""
        return [(key, row, row.stats) for key, row in self.rows.items() if row.stats is not None]


def _joined(first: Row, later: Row) -> Row:
    updated = later if first.update_ratio is None else first
    measured = later if first.stats is None else first
    return replace(
        measured,
        update_ratio=updated.update_ratio,
        unchanged_share=updated.unchanged_share,
        topics=first.topics | later.topics,
    )


class Snapshots(dict[int, Snapshot]):
    """The snapshots of one report, by step. A report may bring news of earlier steps."""

    def __missing__(self, step: int) -> Snapshot:
        return self.setdefault(step, Snapshot(step))

    def in_order(self) -> list[Snapshot]:
        """The earliest first."""
        return [self[step] for step in sorted(self)]
