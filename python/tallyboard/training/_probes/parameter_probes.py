"""The probes of gradients, updates and weights, and the rows that they fill."""

import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tallyboard._errors import OnceWarner
from tallyboard._snapshot.rows import GRADIENTS, WEIGHTS, Key, Row, norm
from tallyboard._snapshot.snapshot import Snapshot, Snapshots
from tallyboard.training._probes import advice
from tallyboard.training._probes.changes import Change
from tallyboard.training._probes.measuring import STATISTICS, Measurement, Outcomes, usable
from tallyboard.training._probes.optimizers import Optimizers
from tallyboard.training._probes.parameters import Parameters
from tallyboard.training._probes.updates import Update, later_number
from tallyboard.training._topics import NOTHING, OF_UPDATES, OF_WEIGHTS, RATIOS, Topics


class ParameterProbes:
    """Gradients are read at the optimizer's step, and weights at the report."""

    def __init__(self, parameters: Parameters, optimizers: Optimizers, warner: OnceWarner) -> None:
        self._parameters, self._optimizers, self._warner = parameters, optimizers, warner
        self._expected = NOTHING
        self._step: int | None = None
        # From `submit` until `fill`.
        self._updates: list[Update] = []
        self._weights: Measurement | None = None
        # The gradients before clipping, and their scale.
        self._unclipped: tuple[Measurement, Callable[[], float]] | None = None
        # Whether the last report came with an update, and with one that no hook saw.
        self.saw_update = self.missed_update = False

    def arm(self, expected: Topics, step: int | None) -> None:
        """Prepares for a batch. `step` is None if it is only a guess."""
        self._expected, self._step = expected, step
        self._optimizers.arm(expected, step)

    def before_clipping(self, scale: Any) -> None:
        """Starts on the norm of all gradients, if it is due."""
        if "gradient_norms" in self._expected | self._optimizers.overdue:
            gradients = {name: p.grad for name, p in self._parameters.current().items()}
            measurement = self._parameters.measure(GRADIENTS, gradients, STATISTICS, self._step)
            self._unclipped = measurement, later_number(1 if scale is None else scale)

    def submit(self, due: Topics, step: int) -> None:
        """Takes the optimizers' steps, and starts on the weights."""
        self._updates, self.missed_update = [], False
        if self._misses_deepspeed(due):
            return
        for probe, first_group in self._optimizers.with_first_groups():
            if update := probe.take(due):
                rates = update.learning_rates.items()
                update.learning_rates = {first_group + group: rate for group, rate in rates}
                self._updates.append(update)
            elif due & OF_UPDATES or not probe.has_sample:
                self.missed_update |= self._optimizers.stepped_unseen(probe)
        self.saw_update = bool(self._updates) or self.missed_update
        if due and not self._optimizers.probes:
            self._updates = self._without_optimizer(due, step)
        if due or self._updates:
            parameters = self._parameters
            weights = parameters.selected(parameters.current())
            if not (due & OF_WEIGHTS or any(update.changes for update in self._updates)):
                weights = {}  # Sharded ranks still compare their steps.
            request = parameters.with_histogram if "weights" in due else STATISTICS
            self._weights = parameters.measure(WEIGHTS, weights, request, step, shares_read=True)

    def fill(self, snapshots: Snapshots, due: Topics, step: int) -> None:
        """Adds what `submit` has started on."""
        updates, measured, unclipped = self._updates, self._weights, self._unclipped
        self._updates, self._weights, self._unclipped = [], None, None
        if measured is None:
            return
        # An optimizer that stepped after its batch was reported has its values at that step.
        targets = [
            snapshots[step if update.step is None or update.step == self._step else update.step]
            for update in updates
        ]
        # A later optimizer usually holds later layers, whose gradients were computed first.
        parts = [*map(self._add_gradients, updates[::-1], targets[::-1])]
        # The gradients of only some optimizers would be no total.
        if len(parts) == max(len(self._optimizers.probes), 1) and None not in parts:
            targets[0].total_gradient_norm = _total_norm(x for part in parts for x in part or ())
            if updates[0].norm_before_clipping is not None:
                targets[0].total_gradient_norm_before_clipping = updates[0].norm_before_clipping
            elif unclipped is not None and (scale := unclipped[1]()):
                total = _total_norm(unclipped[0].take().values())
                targets[0].total_gradient_norm_before_clipping = total and total / scale
        weights = self._described(usable(measured.take(), self._warner), due & OF_WEIGHTS)
        snapshots[step].add_rows(weights)
        snapshots[step].structure_id = self._parameters.structure_id
        counts: list[tuple[float, float]] = []
        for update, target in zip(updates, targets, strict=True):
            if "learning_rates" in update.topics:
                target.learning_rates |= {n: rate() for n, rate in update.learning_rates.items()}
            if update.weights is not None:
                rows = usable(update.weights.take(), self._warner)
                target.add_rows(weights := self._described(rows, update.topics & OF_WEIGHTS))
            if update.changes is not None:
                counts += _add_changes(target, update.changes(), weights, update.topics & RATIOS)
        if total := sum(values for _, values in counts):
            targets[0].unchanged_share = sum(unchanged for unchanged, _ in counts) / total

    def _misses_deepspeed(self, due: Topics) -> bool:
        """Whether DeepSpeed steps the model with another optimizer than ours. Warns if so."""
        parameters, optimizers = self._parameters, self._optimizers
        if due and "deepspeed" in sys.modules and not parameters.are_deepspeeds:
            parameters.current()
        if not parameters.are_deepspeeds or optimizers.are_deepspeeds:
            return False
        optimizers.close()
        if parameters.writes and due & (OF_UPDATES | OF_WEIGHTS):
            self._warner.warn("gradients", "deepspeed", advice.DEEPSPEED_WITHOUT_ENGINE)
        return True

    def _add_gradients(self, update: Update, snapshot: Snapshot) -> list[Row | Exception] | None:
        """Returns all of the update's gradients, if they count towards a total norm."""
        if update.gradients is None:
            return None
        selected = update.gradients.selected.take()
        others = update.gradients.others.take() if update.gradients.others else {}
        were_cleared = not self._optimizers.probes and self._drop_zeros(selected, others)
        topics = update.topics & {"gradients", "gradient_norms"}
        rows = self._described(usable(selected, self._warner), topics)
        snapshot.add_rows(dict(reversed(rows.items())))
        if "gradient_norms" not in topics or were_cleared:
            return None
        return [*selected.values(), *others.values()]

    def _described(self, rows: dict[Key, Row], topics: Topics) -> dict[Key, Row]:
        matrices = self._parameters.matrices
        for key, row in rows.items():
            row.topics, row.is_matrix = topics, key.name in matrices
        return rows

    def _without_optimizer(self, due: Topics, step: int) -> list[Update]:
        parameters = self._parameters.current()
        if (gradients := self._parameters.measure_gradients(parameters, due, step)) is None:
            return []
        trained = [p for p in parameters.values() if p.requires_grad]
        if trained and all(p.grad is None for p in trained):
            message = "there are none at on_batch_end; pass the optimizer to the Monitor"
            self._warner.warn("gradients", "skipped", message)
        return [Update(due, None, gradients=gradients)]

    def _drop_zeros(self, *groups: Outcomes) -> bool:
        """Without the optimizer, a gradient of zeros cannot be told from one that was cleared."""
        zeros = [(group, key) for group in groups for key in group if _is_zero(group[key])]
        for group, key in zeros:
            del group[key]
        if zeros:
            message = "those that are all zero at on_batch_end may have been cleared, and are"
            remedy = "left out; pass the optimizer to the Monitor"
            self._warner.warn("gradients", "zero", f"{message} {remedy}")
        return bool(zeros)


def _total_norm(gradients: Iterable[Row | Exception]) -> float | None:
    """The 2-norm of the gradients together, unless one could not be read."""
    norms = []
    for row in gradients:
        if isinstance(row, Exception) or row.stats is None:
            return None
        norms.append(norm(row.stats))
    return math.hypot(*norms) if norms else None


def _add_changes(
    snapshot: Snapshot, changes: dict[str, Change], weights: dict[Key, Row], topics: Topics
) -> list[tuple[float, float]]:
    """Returns how many of each weight's values are unchanged, and of how many, if that is due."""
    counts: list[tuple[float, float]] = []
    for key, weight in weights.items():
        if (change := changes.get(key.name)) is None or (stats := weight.stats) is None:
            continue
        values = stats.num + stats.not_finite
        if change.values is not None:
            counts.append((values - change.values, values))
        if size := norm(stats):
            if (row := snapshot.rows.get(key)) is None:  # Weights come last in a snapshot.
                row = snapshot.rows[key] = Row(is_matrix=weight.is_matrix)
            row.update_ratio, row.topics = change.norm / size, row.topics | topics
            row.unchanged_share = None if change.values is None else 1 - change.values / values
    return counts if "update_ratios" in topics else []


def _is_zero(outcome: Row | Exception) -> bool:
    stats = None if isinstance(outcome, Exception) else outcome.stats
    return stats is not None and stats.min == stats.max == 0 and not stats.not_finite
