"""A comparison as JSON has it."""

import math
from dataclasses import asdict
from typing import Any

from tallyboard._analysis.diff import text
from tallyboard._analysis.diff.result import Comparison


class Diff(dict[str, Any]):
    """What `tallyboard diff --json` prints. Keys are attributes too, and `str` gives the text."""

    def __init__(self, comparison: Comparison) -> None:
        fields, point = asdict(comparison), comparison.point
        first = {name: fields[name] for name in ("verdict", "step", "kind", "name")}
        errors = {"error": point and point.error, "limit": point and point.limit}
        super().__init__(_without_infinities(first | errors | fields))
        self._text = "\n".join(text.lines(comparison))

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __str__(self) -> str:
        return self._text

    # This is what a failed assertion shows.
    __repr__ = __str__


def _without_infinities(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _without_infinities(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_infinities(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
