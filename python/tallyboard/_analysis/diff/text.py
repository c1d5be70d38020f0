"""A comparison in words. The first line is the answer."""

import math
import textwrap
from collections.abc import Iterator

from tallyboard._analysis.diff.result import (
    ACTIVATIONS,
    DIFFERENT,
    GRADIENTS,
    IDENTICAL,
    SCALARS,
    Comparison,
    Point,
    Setting,
)
from tallyboard._analysis.diff.rounding import USELESS_LIMIT
from tallyboard._analysis.diff.settings import MODE, RANDOM_STATE
from tallyboard._reading.listener import counted, some
from tallyboard._reading.names import printable

_WIDTH = 100
_BEFORE, _AFTER = 3, 2
_MOST_SETTINGS = 8
# Later limits get a sentence if they are so many times the first.
_WORTH_SAYING = 3
_HIDDEN_IN = {ACTIVATIONS: "an output", GRADIENTS: "a gradient", SCALARS: "a curve"}
_LEGEND = "An error is the distance between A and B over their size: 0.01 is 1%."


def lines(comparison: Comparison) -> list[str]:
    """The answer, the errors around it, what to do, and what was and was not compared."""
    paragraphs = [
        [_headline(comparison)],
        _table(comparison) if comparison.verdict == DIFFERENT else [],
        [line for sentence in _advice(comparison) for line in _wrapped(sentence)],
        _listed("Also different:", [*_other_differences(comparison)]),
        [
            f"Compared: {'; '.join(comparison.compared)}.",
            *_listed("Not compared:", comparison.not_compared),
        ],
    ]
    joined = [line for paragraph in paragraphs if paragraph for line in ("", *paragraph)]
    return [printable(line) for line in joined[1:]]


def _headline(comparison: Comparison) -> str:
    verdict, step, point = comparison.verdict, comparison.step, comparison.point
    if verdict == IDENTICAL:
        return "identical: A and B agree bit for bit in all that was compared"
    if point is None:
        return f"different: at step {step}, the setting {comparison.name}"
    if verdict == DIFFERENT:
        return f"different: first at step {step}, in {_subject(comparison, point)}"
    if comparison.given_limit is not None:
        return f"rounding: A and B differ, but by no more than --rtol {comparison.given_limit:g}"
    return "rounding: A and B differ, but only as rounding would explain"


def _subject(comparison: Comparison, point: Point) -> str:
    if point.kind != SCALARS:
        is_only_run = comparison.run in (".", "train")
        return f"the {point.label}" + f" in the run {comparison.run}" * (not is_only_run)
    return f"the curve {point.name}" + f" of the run {comparison.run}" * (comparison.run != ".")


def _table(comparison: Comparison) -> list[str]:
    if (index := comparison.index) is None:
        return []
    start = max(index - _BEFORE, 0)
    shown = comparison.points[start : index + _AFTER + 1]
    width = max(len(point.label) for point in shown)
    title = "rounding explains" if comparison.given_limit is None else "allowed"
    rows = [f"  {'':{width}}  {'error':9}  {title}"]
    for number, point in enumerate(shown, start):
        # Behind the change, all is wrong, and a limit means nothing.
        limit = _limit(point.limit) if number <= index and 0 < point.error < math.inf else ""
        cells = f"{point.label:{width}}  {_error(point.error):9}  {limit:17}  {point.remark}"
        rows.append(f"{'>' if number == index else ' '} {cells}".rstrip())
    return [*rows, f"  {_LEGEND}"]


def _error(error: float) -> str:
    return "identical" if error == 0 else "-" if math.isinf(error) else _number(error)


def _limit(limit: float) -> str:
    return "nothing" if limit == 0 else "anything" if limit >= 2 else f"up to {_number(limit)}"


def _number(value: float) -> str:
    return f"{value:.2g}" if value >= 1e-3 else f"{value:.1e}"


def _advice(comparison: Comparison) -> Iterator[str]:
    if comparison.verdict != DIFFERENT and (point := comparison.point) is not None:
        yield (
            f"The first difference is at step {point.step}, in {_subject(comparison, point)}: "
            f"an error of {_number(point.error)} (distance over size)."
        )
    first, later = comparison.could_hide, comparison.could_hide_later
    if first and comparison.given_limit is None:
        yield f"At that step, the noise could hide {_bugs(first)}."
    if any(limit > _WORTH_SAYING * first.get(kind, 0) for kind, limit in later.items()):
        yield f"At later steps, it could hide {_bugs(later)}."
    if comparison.drift_step is not None:
        yield f"From step {comparison.drift_step} on, the runs have drifted too far apart to tell."
    yield from comparison.hints


def _bugs(limits: dict[str, float]) -> str:
    return ", and ".join(
        f"any bug in {_HIDDEN_IN[kind]}"
        if limit >= USELESS_LIMIT
        else f"a bug that changes {_HIDDEN_IN[kind]} by up to {float(f'{100 * limit:.2g}'):g}%"
        for kind, limit in limits.items()
    )


def _other_differences(comparison: Comparison) -> Iterator[str]:
    for noun, names in [
        ("input", comparison.inputs),
        ("starting weight", comparison.starting_weights),
        ("more curve", comparison.also if comparison.verdict == DIFFERENT else []),
    ]:
        if names and names != [comparison.name]:
            yield f"{counted(len(names), noun)}: {some(names, len(names))}"
    plain = [s for s in comparison.settings if not s.name.startswith((MODE, RANDOM_STATE))]
    plain.sort(key=lambda setting: setting.name != comparison.name)
    yield from map(_setting, plain[:_MOST_SETTINGS])
    if rest := [setting.name for setting in plain[_MOST_SETTINGS:]]:
        yield f"{counted(len(rest), 'more setting')}: {some(rest, len(rest))}"
    modes = [s for s in comparison.settings if s.name.startswith(MODE)]
    for a, b in ("train", "eval"), ("eval", "train"):
        if names := [s.name.removeprefix(MODE) for s in modes if s.a == a]:
            yield f"in {a} mode in A, in {b} mode in B: {some(names, len(names))}"
    if states := [s for s in comparison.settings if s.name.startswith(RANDOM_STATE)]:
        names = [f"{s.name.removeprefix(RANDOM_STATE)} (from step {s.step})" for s in states]
        yield f"the random state of {', '.join(names)}"


def _setting(setting: Setting) -> str:
    since = f" (from step {setting.step})" if setting.step else ""
    a, b = (
        f"{value:.9g}" if isinstance(value, float) else value for value in (setting.a, setting.b)
    )
    return f"{setting.name}: {a} in A, {b} in B{since}"


def _listed(title: str, items: list[str]) -> list[str]:
    return [title, *(line for item in items for line in _wrapped(item, "  "))] if items else []


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=2 * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
