"""The few tags that say which layer to look at."""

from itertools import chain
from typing import Any

from tallyboard._snapshot.rows import Key
from tallyboard._snapshot.snapshot import Snapshot
from tallyboard.training._checks import layers
from tallyboard.training._checks.layers import Score
from tallyboard.training._output import heat_map, markdown
from tallyboard.training._output.tags import Values

# TensorBoard sorts an underscore before all letters, and opens only the first groups of tags.
GROUP = "_overview/"


class Overview:
    """Turns the rows of a step into values. It remembers the earlier steps for the picture.

    Rows that were overdue, such as the gradients of an accumulated step, come with later reports.
    """

    def __init__(self) -> None:
        self._checks = layers.LayerChecks()
        # Severities by step and then by layer. Old columns are joined, so the whole run is shown.
        self._columns: dict[int, dict[str, float]] = {}
        self._unfinished: Snapshot | None = None
        # The keys of that snapshot as they came, which is the order of the picture's rows.
        self._keys: list[Key] = []
        self._nan_has_spread = False

    def begin(self, step: int) -> None:
        """Begins the overview of a step."""
        self._unfinished, self._keys = Snapshot(step), []

    def add(self, snapshot: Snapshot, nan_has_spread: bool) -> None:
        """Adds rows. With `nan_has_spread`, the first that has a NaN need not be its source."""
        if self._unfinished is not None:
            known = self._unfinished.rows
            self._keys += [key for key, _ in snapshot.in_model_order() if key not in known]
            self._unfinished.add_rows(snapshot.rows)
            self._nan_has_spread = nan_has_spread

    def finish(self) -> tuple[Values, int]:
        """Numbers, texts and an image, with their step. There are none if nothing was measured."""
        snapshot, self._unfinished = self._unfinished, None
        return ({}, 0) if snapshot is None else (self._values(snapshot), snapshot.step)

    def _values(self, snapshot: Snapshot) -> Values:
        ranked = self._checks.ranked(snapshot)
        if not ranked:
            return {}
        hides_source = self._nan_has_spread and ranked[0][0].check is layers.NOT_FINITE
        values: Values = {
            "heat_map": self._picture(snapshot, ranked, hides_source),
            "layers": markdown.worst_layers(ranked, hides_source),
        }
        for scores in ranked:
            if (check := scores[0].check) is not layers.NOT_FINITE:
                worst = max if check.limit > check.usual else min
                values[f"worst_{check.name}"] = float(worst([score.value for score in scores]))
        if losses := layers.format_losses(snapshot):
            values["number_formats"] = markdown.number_formats(losses)
            values |= {f"worst_share_{name}": shares[0][0] for name, shares in losses.items()}
        return {GROUP + tag: value for tag, value in values.items()}

    def _picture(self, snapshot: Snapshot, ranked: list[list[Score]], hides_source: bool) -> Any:
        of_rows: dict[Key, float] = {}
        for _, key, _, severity, _ in chain.from_iterable(ranked):
            if severity > of_rows.setdefault(key, 0):
                of_rows[key] = severity
        column: dict[str, float] = {}
        for key in self._keys:
            if key in of_rows and of_rows[key] > column.get(layer := key.layer, -1):
                column[layer] = of_rows[key]
        self._add_column(snapshot.step, column)
        first = ranked[0][0]
        if hides_source:
            return heat_map.picture(
                self._columns, ("NaN has spread", markdown.UNKNOWN_SOURCE), None
            )
        if first.severity < 1:
            return heat_map.picture(self._columns, ("no alarm", f"at step {snapshot.step}"), None)
        headline = first.key.label, f"{first.check.title}: {first.amount}"
        return heat_map.picture(self._columns, headline, first.key.layer)

    def _add_column(self, step: int, column: dict[str, float]) -> None:
        kept = [item for item in self._columns.items() if item[0] < step]  # After a roll-back.
        if len(kept) >= heat_map.MOST_STEPS:
            # The two neighbours that span the fewest steps become one, which keeps the axis even.
            i = min(range(len(kept) - 2), key=lambda i: kept[i + 2][0] - kept[i][0])
            (start, a), (_, b) = kept[i : i + 2]
            kept[i : i + 2] = [(start, {n: max(a.get(n, 0), b.get(n, 0)) for n in a | b})]
        self._columns = {**dict(kept), step: column}
