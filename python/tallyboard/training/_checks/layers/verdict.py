"""Says which of a step's alarms is the cause of the others."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tallyboard._snapshot.rows import Key
from tallyboard._snapshot.snapshot import Snapshot
from tallyboard.training._checks.layers import rules
from tallyboard.training._checks.layers.history import Comparison, History
from tallyboard.training._checks.layers.jumps import Jumps
from tallyboard.training._checks.layers.rules import RULES, Rule
from tallyboard.training._checks.layers.table import Indices, Numbers, Table
from tallyboard.training._checks.names import INHERITED

SHOWN = 3
# The value at which each rule starts to look bad, and that at which it does. They order the rules
# that have no alarm. A checkpoint that has reached the second gets a note.
_SCALES = {
    rules.NOT_FINITE: (0.5, 1),
    rules.UPDATE: (0.01, 0.1),
    rules.OUTLIER: (2, 20),
    rules.DEAD: (0.4, 0.8),
    rules.GROWTH: (2, 100),
    rules.MAGNITUDE: (30, 10_000),
    rules.ZEROS: (0.7, 0.98),
    rules.VANISHING: (1e-3, 1e-6),
}


class Score(NamedTuple):
    """One rule's result for one tensor. `level` and `usual` are as in `Rule`."""

    rule: Rule
    key: Key
    value: float
    level: float
    usual: float
    is_alarm: bool
    channel: int | None = None

    @property
    def amount(self) -> str:
        """The value in words."""
        channel = "" if self.channel is None else f" in channel {self.channel}"
        return self.rule.pattern.format(self.value) + channel


class Onset(NamedTuple):
    """How an alarm began: the fault's first step, its last usual one, and the weights to blame."""

    step: int
    usual_step: int
    jumped: Key | None


class Verdict(NamedTuple):
    """What the rules say about one step."""

    step: int
    # A few scores for each rule. The likeliest cause comes first, among rules and among scores.
    ranked: list[list[Score]]
    # That of the first score, if it is an alarm with a history.
    onset: Onset | None
    worst_values: dict[Rule, float]
    severities: dict[Key, float]
    tensors_not_finite: int
    # What looked bad at the first measurement, for each rule with the worst first.
    inherited: list[list[Score]]
    # The names of the checks that had something to judge.
    checked: set[str]


class LayerChecks:
    """Judges one snapshot after another."""

    def __init__(self, skipped: Collection[str] = ()) -> None:
        self._history, self._is_first = History(skipped), True
        self._structure_id: int | None = None
        self.restart()

    def restart(self) -> None:
        """For training that has gone back to a checkpoint, whose weights are no jump."""
        self._jumps, self._last_jumped = Jumps(), list[Key]()
        self._onsets: dict[tuple[Rule, Key], Onset] = {}

    def judge(self, snapshot: Snapshot) -> Verdict:
        """Takes the next snapshot."""
        if snapshot.structure_id != self._structure_id:
            self._structure_id, self._jumps = snapshot.structure_id, Jumps()
            self._history.forget_fading()
        # The user may have set numpy to raise, and NaN stands for all that was not measured.
        with np.errstate(all="ignore"):
            return self._judge(Table(snapshot))

    def _judge(self, table: Table) -> Verdict:
        # Weights are read after a step's outputs, so the outputs may show a jump one step later.
        jumped = self._jumps.follow(table)
        jumped, self._last_jumped = [*jumped, *self._last_jumped], jumped
        causes = _jump_before_each(table, jumped)
        found = self._history.compare(table, causes >= 0, self._jumps.is_calm)
        alarms = self._in_order(table, found, jumped, causes)
        ranked: dict[Rule, list[Score]] = {rule: [] for rule, _ in alarms}
        for rule, column in alarms:
            if len(ranked[rule]) < SHOWN:
                ranked[rule].append(_score(table, found, rule, column))
        worst, badness = {}, {}
        for rule, (low, high) in _SCALES.items():
            if len(columns := _worst_columns(table, found, rule)):
                worst[rule] = value = float(found.values[rules.ROW[rule], columns[0]])
                badness[rule] = math.log(max(value, 1e-300) / low, high / low)
                scores = ranked.setdefault(rule, [])
                others = (_score(table, found, rule, column) for column in columns[:SHOWN])
                scores += [each for each in others if not each.is_alarm][: SHOWN - len(scores)]
        alarming = list(dict.fromkeys(rule for rule, _ in alarms))
        calm = sorted(ranked.keys() - alarming, key=lambda r: (-min(badness[r], 1), rules.ROW[r]))
        is_first, self._is_first = self._is_first, self._is_first and not table.keys
        return Verdict(
            table.step,
            [ranked[rule] for rule in (*alarming, *calm)],
            self._onsets.get((alarms[0][0], table.keys[alarms[0][1]])) if alarms else None,
            worst,
            dict(zip(table.keys, found.severities.max(axis=0).tolist(), strict=True)),
            int(np.count_nonzero(table.not_finite > 0)),
            _inherited(table, found) if is_first else [],
            {INHERITED, *(rule.name for rule in RULES if (found.usual[rules.ROW[rule]] > 0).any())},
        )

    def _in_order(
        self, table: Table, found: Comparison, jumped: list[Key], causes: Indices
    ) -> list[tuple[Rule, int]]:
        """The rule and the column of each alarm: NaN first, then the newest fault, from its source.

        An alarm that no jump explains is taken for a consequence of the fault that is under way.
        """
        old, self._onsets, ranks = self._onsets, {}, {}
        ongoing = max((onset.step for onset in old.values()), default=table.step)
        rows, columns = np.nonzero(found.severities >= 1)
        places = _places(table) if len(rows) else np.empty(0)
        for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
            rule, key = RULES[row], table.keys[column]
            if rule is rules.NOT_FINITE:
                ranks[rule, column] = (-math.inf, 0, column, row)
                continue
            if (onset := old.get((rule, key))) is None:
                cause = jumped[causes[column]] if causes[column] >= 0 else None
                same = (each.step for each in old.values() if each.jumped == cause)
                step = ongoing if cause is None else max(same, default=table.step)
                onset = Onset(step, int(found.usual_steps[row, column]), cause)
            self._onsets[rule, key] = onset
            place = places[column]
            if rule is rules.UPDATE and onset.jumped is None:  # It does not spread.
                place = -1 - found.levels[row, column]
            elif rule is rules.DEAD:  # That says more than the large inputs that have killed them.
                place -= 1.25
            is_late = (rule, key) not in old and bool(old)
            ranks[rule, column] = (-onset.step, is_late, place, row)
        return sorted(ranks, key=ranks.__getitem__)


def _places(table: Table) -> Numbers:
    """The order of computation, with a layer's weights behind its output, and gradients last."""
    places, outputs = np.arange(len(table.keys), dtype=np.float64), _output_columns(table)
    for column in np.flatnonzero(table.is_weight).tolist():
        if (output := _output_column(table.keys[column], outputs)) is not None:
            places[column] = output + 0.5
    places[table.is_gradient] += len(places)
    return places


def _jump_before_each(table: Table, jumped: list[Key]) -> Indices:
    """For each tensor, the index of the nearest jump that can have changed it, or else -1."""
    causes = np.full(len(table.keys), -1)
    outputs = _output_columns(table) if jumped else {}
    starts = [_output_column(key, outputs) or 0 for key in jumped]
    for index in sorted(range(len(jumped)), key=lambda index: (starts[index], -index)):
        causes[starts[index] :][table.is_output[starts[index] :]] = index
        if jumped[index] in table.keys:
            causes[table.keys.index(jumped[index])] = index
    return causes


def _output_columns(table: Table) -> dict[str, int]:
    return {table.keys[column].name: column for column in np.flatnonzero(table.is_output)[::-1]}


def _output_column(weights: Key, outputs: dict[str, int]) -> int | None:
    """That of their layer, or else of the nearest module around it whose output is watched."""
    name = weights.layer
    while name and name not in outputs:
        name = name[: max(name.rfind("."), 0)]
    return outputs.get(name or "output")


def _worst_columns(table: Table, found: Comparison, rule: Rule) -> Indices:
    values = found.values[rules.ROW[rule]]
    if rule is rules.GROWTH and table.is_output.any():
        values = np.where(table.is_output, values, math.nan)
    order = np.argsort(values if rule is rules.VANISHING else -values, kind="stable")
    return order[: np.count_nonzero(~np.isnan(values))]


def _score(table: Table, found: Comparison, rule: Rule, column: int) -> Score:
    place, channel = (rules.ROW[rule], column), None
    value, level, usual = (float(each[place]) for each in (found.values, found.levels, found.usual))
    is_alarm = bool(found.severities[place] >= 1)
    if rule is rules.OUTLIER and (channels := table.rows[column].channels) is not None:
        channel = channels.outlier_channel
        if is_alarm:  # The new outlier need not be the highest.
            value, channel = level, int(found.channels[column])
    return Score(rule, table.keys[column], value, level, usual, is_alarm, channel)


def _inherited(table: Table, found: Comparison) -> list[list[Score]]:
    # A layer whose weights start at zero puts out zeros, and so do those that pass them on.
    is_zero, is_trained = table.largest == 0, np.array([row.is_trained for row in table.rows], bool)
    is_meant = is_zero & (is_trained | ~table.is_output | np.append(False, is_zero[:-1]))
    lists = []
    for rule in (rules.OUTLIER, rules.MAGNITUDE, rules.DEAD, rules.VANISHING):
        values, limit = found.values[rules.ROW[rule]], _SCALES[rule][1]
        is_bad = ~is_meant & (values <= limit if rule is rules.VANISHING else values >= limit)
        columns = [column for column in _worst_columns(table, found, rule) if is_bad[column]]
        lists.append([_score(table, found, rule, column) for column in columns])
    return [scores for scores in lists if scores]
