"""Compares two logs: by their fingerprints where they have some, and by their curves."""

import math
from dataclasses import dataclass
from typing import Any

from tallyboard._analysis.diff import settings, tags
from tallyboard._analysis.diff.curves import Curve
from tallyboard._analysis.diff.logged import Curves, tags_by_kind
from tallyboard._analysis.diff.outer_module import with_common_names
from tallyboard._analysis.diff.pairing import Log
from tallyboard._analysis.diff.parting import judge_curves
from tallyboard._analysis.diff.result import (
    DIFFERENT,
    IDENTICAL,
    ROUNDING,
    SCALARS,
    Comparison,
    Setting,
)
from tallyboard._analysis.diff.tensors import TensorJudge
from tallyboard._reading.feeding import size_of
from tallyboard._reading.files import Location, Run
from tallyboard._reading.fingerprints import fingerprinted_steps
from tallyboard._reading.listener import Listener, Silent, counted, some
from tallyboard._reading.names import Patterns, printable
from tallyboard._reading.table import read_table
from tallyboard._snapshot import stored_fingerprints

_SEVERITY = {DIFFERENT: 0, ROUNDING: 1, IDENTICAL: 2}
# Where tensors differ by rounding, a loss may differ by this much, or by as much as an output may.
_LEAST_FOR_A_LOSS = 0.1
_RECORD_FINGERPRINTS = (
    "Curves cannot always tell a bug from rounding that has grown. To learn that, and the layer, "
    "run both again with Monitor(..., fingerprint_interval=1)."
)


class _Omissions(Listener):
    """Passes progress on, and keeps what a reading leaves out for the result."""

    def __init__(self, progress: Listener) -> None:
        self.lines: dict[str, None] = {}
        self._progress = progress

    def advance(self, size: int) -> None:
        self._progress.advance(size)

    def skipped(self, message: str) -> None:
        self.lines[printable(message)] = None

    def superseded(self, points: str) -> None:
        self.skipped(points)


@dataclass
class _Partners:
    """A run of A, the same of B and perhaps of the harmless log, with the tags of the first two."""

    name: str
    runs: list[Run]
    kinds: list[dict[str, list[str]]]

    def has_fingerprints(self, side: int) -> bool:
        return stored_fingerprints.TAG in self.kinds[side].get(stored_fingerprints.PLUGIN, ())

    def all_tags(self) -> dict[str, list[str]]:
        a, b = self.kinds
        return {kind: sorted({*a.get(kind, ()), *b.get(kind, ())}) for kind in a | b}


def compare(
    a: Location,
    b: Location,
    *,
    exact: bool = False,
    noise: Location | None = None,
    patterns: Patterns = None,
    rtol: float | None = None,
    progress: Listener | None = None,
) -> Comparison:
    """The verdict on the logs `a` and `b`. The options are those of `tallyboard diff`."""
    if rtol is not None and not 0 <= rtol < math.inf:
        raise ValueError(f"rtol must be a number from 0 up, not {rtol}")
    if exact and (rtol is not None or noise is not None):
        raise ValueError("exact allows no difference, so it cannot go with rtol or noise")
    progress = progress or Listener()
    omissions = _Omissions(progress)
    logs = [Log(location, omissions) for location in (a, b, noise) if location is not None]
    progress.expect(3 * sum(size_of(log.runs.values()) for log in logs))
    partners = _partners(logs, omissions)
    by_tensors = _by_fingerprints(partners, exact, omissions)
    curves = Curves(patterns, has_fingerprints=by_tensors is not None)
    if by_tensors is None or not by_tensors[1].coverage.split:
        for each in partners:
            curves.add(each.name, each.runs, each.all_tags(), omissions)
    rtol = 0.0 if exact else rtol
    if by_tensors is None:
        result = _by_curves(curves, rtol, omissions)
        is_noise_used = any(curve.noise for curve in curves.curves)
    else:
        result = _with_curves(*by_tensors, curves, rtol, omissions)
        is_noise_used = by_tensors[1].coverage.noise_steps > 0
    if noise is not None and not is_noise_used and result.verdict != IDENTICAL:
        omissions.skipped("the run of --noise, which lacks the steps or the fingerprints of A")
    if exact or result.kind == SCALARS:
        result.given_limit = rtol
    result.only_in_a += curves.lone_tags(0)
    result.only_in_b += curves.lone_tags(1)
    result.not_compared += [*curves.not_compared(), *omissions.lines]
    result.settings += _differing_hparams(partners)
    return result


def _partners(logs: list[Log], omissions: _Omissions) -> list[_Partners]:
    a, b, *noise = logs
    names = a.partners(b)
    for side, log, paired in ("A", a, set(names)), ("B", b, set(names.values())):
        if lone := [name for name in log.runs if name not in paired]:
            omissions.skipped(
                f"{counted(len(lone), 'run')} only in {side}: {some(lone, len(lone))}"
            )
    harmless = {name: c.runs[theirs] for c in noise for name, theirs in a.partners(c).items()}
    partners = []
    for name, theirs in names.items():
        runs = [a.runs[name], b.runs[theirs]]
        kinds = [tags_by_kind(run, omissions) for run in runs]
        runs += [harmless[name]] if name in harmless else []
        partners.append(_Partners(theirs if name == "." else name, runs, kinds))
    return partners


def _by_fingerprints(
    partners: list[_Partners], exact: bool, omissions: _Omissions
) -> tuple[Comparison, TensorJudge] | None:
    """Of several runs with fingerprints, such as those of ranks, the one that differs first."""
    judged = []
    for each in partners:
        sides = [side for number, side in enumerate("AB") if each.has_fingerprints(number)]
        if len(sides) == 1:
            omissions.skipped(f"fingerprints, which only {sides[0]} has")
        if len(sides) < 2:
            continue
        a, b, *noise = with_common_names([fingerprinted_steps(run, omissions) for run in each.runs])
        judge = TensorJudge(a, b, noise[0] if noise else (), exact)
        if (result := judge.run()) is not None:
            result.run = None if result.verdict == IDENTICAL else each.name
            judged.append((result, judge))
        else:
            omissions.skipped("fingerprints, since the runs have no layer and step in common")
        for line in judge.coverage.not_compared():
            omissions.skipped(line)
    if not judged:
        return None
    result, judge = min(judged, key=lambda each: _precedence(each[0]))
    result.compared.append(judge.coverage.compared())
    if len(judged) > 1:
        result.compared[-1] += f", and those of {counted(len(judged) - 1, 'more run')}"
    elif judge.may_be_another_rank:
        result.hints.append(
            "Only one rank's passes were compared, and gradients come from all. To see the others, "
            "give the Monitor all_ranks=True."
        )
    result.only_in_a, result.only_in_b = map(judge.coverage.lone_names, "AB")
    return result, judge


def _precedence(result: Comparison) -> tuple[int, int, float]:
    """A fault in one rank's forward pass reaches the others later, in the gradients."""
    index = math.inf if result.index is None else result.index
    return _SEVERITY[result.verdict], result.step or 0, index


def _by_curves(curves: Curves, rtol: float | None, omissions: _Omissions) -> Comparison:
    if not curves.curves:
        reasons = "; ".join([*curves.not_compared(), *omissions.lines])
        raise ValueError(
            "the runs have no fingerprints, scalars or histograms at a common step"
            + f" (left out: {reasons})" * bool(reasons)
        )
    result = judge_curves(curves.curves, rtol)
    result.compared.append(_described(curves.curves))
    if result.verdict != IDENTICAL:
        result.hints.append(_RECORD_FINGERPRINTS)
    return result


def _with_curves(
    result: Comparison,
    judge: TensorJudge,
    logged: Curves,
    rtol: float | None,
    omissions: _Omissions,
) -> Comparison:
    """Curves can show what fingerprints do not cover, such as a wrong evaluation."""
    curves = logged.curves
    if result.verdict == ROUNDING and rtol is None and judge.last_clear_step is not None:
        losses = (c.through(judge.last_clear_step) for c in curves if tags.is_loss(c.tag))
        curves = [c for c in losses if len(c.steps) and "epoch" not in c.tag.lower()]
        rtol = max(judge.output_limit, _LEAST_FOR_A_LOSS)
        if _points_of(curves) < _points_of(logged.curves):
            omissions.skipped(
                "curves that rounding can move far: all but the losses up to step "
                f"{judge.last_clear_step} (--rtol compares them)"
            )
    if not curves:
        return result
    by_curves = judge_curves(curves, rtol)
    result.compared.append(_described(curves))
    if _SEVERITY[by_curves.verdict] < _SEVERITY[result.verdict]:
        by_curves.hints.append(
            "The fingerprinted tensors agree. Look at how this value is computed, and at what has "
            "no fingerprints: other steps, and evaluations."
        )
        for shared in "settings", "compared", "only_in_a", "only_in_b":
            setattr(by_curves, shared, getattr(result, shared))
        return by_curves
    point = by_curves.point
    if by_curves.verdict == DIFFERENT and point and point.step in judge.unseen_steps:
        result.hints.append(f"The curve {point.name} parts at step {point.step}.")
    return result


def _points_of(curves: list[Curve]) -> int:
    return sum(len(curve.steps) for curve in curves)


def _described(curves: list[Curve]) -> str:
    return f"{counted(_points_of(curves), 'point')} of {counted(len(curves), 'curve')}"


def _differing_hparams(partners: list[_Partners]) -> list[Setting]:
    values: tuple[dict[str, Any], dict[str, Any]] = {}, {}
    for each in partners:
        for run, kinds, of_side in zip(each.runs, each.kinds, values, strict=False):
            if "hparams" in kinds:
                for record in read_table([run], "hparams", lambda _: True, False, Silent()).points:
                    of_side.update(record)
    return list(settings.differing(*values, "hparams/", None))
