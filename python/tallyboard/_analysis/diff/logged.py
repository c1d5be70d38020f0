"""Gathers the curves of two logs, and keeps a list of all that is left out."""

from collections import defaultdict
from collections.abc import Iterator

from tallyboard import _native
from tallyboard._analysis.diff import tags
from tallyboard._analysis.diff.curves import KINDS, Curve, Series, Unmatched, matched, read_series
from tallyboard._reading.feeding import Feed
from tallyboard._reading.files import Run
from tallyboard._reading.listener import Listener, counted, some
from tallyboard._reading.names import Patterns, Selection
from tallyboard._snapshot import stored

_DERIVED = "that the Monitor derives from tensors"


def tags_by_kind(run: Run, listener: Listener) -> dict[str, list[str]]:
    """What a run has, by the name of TensorBoard's plugin for it."""
    Feed().read(run.files, overview := _native.Overview(), listener)
    kinds = defaultdict(list)
    for tag, kind, *_ in overview.lines():
        kinds[kind].append(tag)
    return dict(kinds)


class Curves:
    """The curves of all pairs of runs. `patterns` are those of `--tags`."""

    def __init__(self, patterns: Patterns, has_fingerprints: bool) -> None:
        self.curves: list[Curve] = []
        self._patterns = Selection(patterns, "tags")
        # Timing and memory are compared only for a pattern that names them.
        self._timing = Selection([*filter(tags.is_timing_or_memory, self._patterns.unmatched)], "")
        self._has_fingerprints = has_fingerprints
        self._has_read = False
        self._only = Unmatched(), Unmatched()
        self._left_out: dict[str, dict[str, None]] = defaultdict(dict)

    def add(
        self, name: str, runs: list[Run], kinds: dict[str, list[str]], listener: Listener
    ) -> None:
        """`runs` are A's, B's and perhaps a harmless one. `kinds` has the tags of the first two."""
        self._has_read = True
        for kind, of_kind in kinds.items():
            if kind in KINDS:
                wanted = set(filter(self._is_wanted, of_kind))
                for tag in sorted(means := tags.job_means(wanted)):
                    self._left_out["with a job's mean, which a resume starts anew"][tag] = None
                wanted -= means
                if wanted:
                    series = [read_series(run, kind, wanted.__contains__, listener) for run in runs]
                    self._add_series(name, *series)
            elif kind not in (stored.PLUGIN, "hparams"):
                plain = (tag for tag in of_kind if not tags.is_monitors_summary(tag))
                for tag in filter(self._patterns, plain):
                    self._left_out["of other kinds, such as images and text"][tag] = None

    def _add_series(
        self, run: str, a: dict[str, Series], b: dict[str, Series], *noise: dict[str, Series]
    ) -> None:
        harmless = {c.tag: c for n in noise for c in matched(run, a, n, Unmatched(), Unmatched())}
        for curve in matched(run, a, b, *self._only):
            curve.noise = harmless.get(curve.tag)
            self.curves.append(curve)

    def _is_wanted(self, tag: str) -> bool:
        if not self._patterns(tag):
            reason = "outside --tags"
        elif tags.is_monitors_summary(tag) or (
            self._has_fingerprints and tags.is_monitors_tensor(tag)
        ):
            reason = _DERIVED
        elif tags.is_timing_or_memory(tag) and not self._timing(tag):
            reason = "of timing and memory"
        else:
            return True
        self._left_out[reason][tag] = None
        return False

    def not_compared(self) -> Iterator[str]:
        """A line for each reason."""
        for side, only in zip("AB", self._only, strict=True):
            if only.tags:
                yield _listed(only.tags, f"only in {side}")
            if only.points.count:
                yield f"{counted(only.points.count, 'point')} only in {side} ({only.points})"
        for reason, left_out in self._left_out.items():
            yield _listed(list(left_out), reason)
        if self._has_read:
            yield from (f"no tag matches {pattern!r}" for pattern in self._patterns.unmatched)

    def lone_tags(self, side: int) -> list[str]:
        """The tags that only A (0) or only B (1) has."""
        return self._only[side].tags


def _listed(names: list[str], reason: str) -> str:
    examples = "" if reason == _DERIVED else f": {some(names, len(names))}"
    return f"{counted(len(names), 'tag')} {reason}{examples}"
