"""The few tags that say which layer to look at."""

from collections.abc import Collection
from typing import Any

from tallyboard._snapshot.rows import Key
from tallyboard._snapshot.snapshot import Snapshot
from tallyboard.training._checks.formats import format_losses
from tallyboard.training._checks.layers import rules
from tallyboard.training._checks.layers.alarms import Alarms
from tallyboard.training._checks.layers.verdict import LayerChecks, Verdict
from tallyboard.training._output import heat_map, markdown
from tallyboard.training._output.tags import Values

# TensorBoard sorts an underscore before all letters, and opens only the first groups of tags.
GROUP = "_overview/"


class Overview:
    """Turns the rows of a step into values. It remembers the earlier steps for the picture.

    Rows that were overdue, such as the gradients of an accumulated step, come with later reports.
    """

    def __init__(self, skipped: Collection[str], has_recorder: bool) -> None:
        self._checks, self.alarms = LayerChecks(skipped), Alarms()
        # The checks that have had something to judge.
        self.checked: set[str] = set()
        # The layer where the flight recorder has seen a NaN begin.
        self.nan_source: str | None = None
        self._unknown_source = "only flight_recorder can name its source"
        if has_recorder:
            self._unknown_source = "the flight recorder saw no layer go wrong first"
        # Severities by step and then by layer. Old columns are joined, so the whole run is shown.
        self._columns: dict[int, dict[str, float]] = {}
        self._unfinished: Snapshot | None = None
        # The keys of that snapshot as they came, which is the order of the picture's rows.
        self._keys: list[Key] = []
        self._nan_has_spread = False

    def restart(self) -> None:
        """Makes every fault new again, for training that has gone back to a checkpoint."""
        self._checks.restart()
        self.alarms.restart()
        self.nan_source = None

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
            if snapshot.structure_id is not None:
                self._unfinished.structure_id = snapshot.structure_id

    def finish(self) -> tuple[Values, int]:
        """Numbers, texts and an image, with their step. There are none if nothing was measured."""
        snapshot, self._unfinished = self._unfinished, None
        return ({}, 0) if snapshot is None else (self._values(snapshot), snapshot.step)

    def _values(self, snapshot: Snapshot) -> Values:
        verdict = self._checks.judge(snapshot)
        if not verdict.ranked:
            return {}
        self.alarms.add(verdict)
        self.checked |= verdict.checked
        first = verdict.ranked[0][0]
        has_spread = self._nan_has_spread and first.is_alarm and first.rule is rules.NOT_FINITE
        source = None
        if has_spread:
            source = self._unknown_source if self.nan_source is None else self.nan_source
        values: Values = {
            "heat_map": self._picture(verdict, has_spread),
            "layers": markdown.worst_layers(verdict, source),
        }
        for rule, value in verdict.worst_values.items():
            if rule is not rules.NOT_FINITE:
                values[f"worst_{rule.name.replace('-', '_')}"] = value
        if losses := format_losses(snapshot):
            values["number_formats"] = markdown.number_formats(losses)
            values |= {f"worst_share_{name}": shares[0][0] for name, shares in losses.items()}
        return {GROUP + tag: value for tag, value in values.items()}

    def _picture(self, verdict: Verdict, nan_has_spread: bool) -> Any:
        column: dict[str, float] = {}
        for key in self._keys:
            if (severity := verdict.severities.get(key, -1)) > column.get(layer := key.layer, -1):
                column[layer] = severity
        self._add_column(verdict.step, column)
        first, blamed = verdict.ranked[0][0], None
        if nan_has_spread and (blamed := self.nan_source) is not None:
            headline = blamed, "went wrong first, and NaN has spread"
        elif nan_has_spread:
            headline = "NaN has spread", self._unknown_source
        elif first.is_alarm:
            blamed = first.key.layer
            headline = first.key.label, f"{first.rule.title}: {first.amount}"
        else:
            headline = "no layer alarm", f"at step {verdict.step}"
        return heat_map.picture(self._columns, headline, blamed)

    def _add_column(self, step: int, column: dict[str, float]) -> None:
        kept = [item for item in self._columns.items() if item[0] < step]  # After a roll-back.
        if len(kept) >= heat_map.MOST_STEPS:
            # The two neighbours that span the fewest steps become one, which keeps the axis even.
            i = min(range(len(kept) - 2), key=lambda i: kept[i + 2][0] - kept[i][0])
            (start, a), (_, b) = kept[i : i + 2]
            kept[i : i + 2] = [(start, {n: max(a.get(n, 0), b.get(n, 0)) for n in a | b})]
        self._columns = {**dict(kept), step: column}
