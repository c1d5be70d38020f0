"""Decides which curves share a chart, and which charts come first."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tallyboard._analysis.splits import TRAINING, VALIDATION, split_named, without_split

_LOSS = re.compile(r"loss(?!.?(scal|weight|coef))|(?<![a-z])(cost|nll|objective)(?![a-z])", re.I)
_SCORE = re.compile(
    r"accura|reward|perplex|(?<![a-z])(acc\d?|top.?1|f1|auc|m?iou|map|bleu|wer|ppl|rew|return"
    r"|mae|r?mse|error|score)(?![a-z])",
    re.I,
)
# What a Monitor logs besides the user's metrics, and few would look for first.
_SECONDARY = re.compile(
    r"_|(batch_size|unchanged_share)$"
    r"|(epoch|memory|speed|gradient_norm|weight_mean|weight_std|update_ratio|not_finite)/"
)
# A group of tags with more charts than this goes behind the smaller ones.
_LARGE_GROUP = 12
_MOST_SCORES, _MOST_IN_THE_TABLE = 2, 6


class Metric(NamedTuple):
    """What a curve shows: a tag, in a directory with some role in its run."""

    tag: str
    role: str

    @property
    def split(self) -> str:
        """Training, validation, testing or ""."""
        return split_named(self.role) or without_split(self.tag)[1]


class Chart(NamedTuple):
    """One metric, or its forms for training and validation."""

    title: str
    metrics: list[Metric]


def charts_of(metrics: Iterable[Metric]) -> list[Chart]:
    """All charts, in the order in which they are listed."""
    alike = defaultdict(list)
    for metric in metrics:
        alike[without_split(metric.tag)[0]].append(metric)
    charts = []
    for title, each in alike.items():
        if len(each) > 1:
            each.sort(key=lambda metric: (metric.split not in ("", TRAINING), metric))
        charts.append(Chart(title if len({tag for tag, _ in each}) > 1 else each[0].tag, each))
    sizes = Counter(_group(chart.title) for chart in charts)

    def place(chart: Chart) -> tuple[bool, bool, bool, list[str]]:
        group = _group(chart.title)
        is_large = bool(group) and sizes[group] > _LARGE_GROUP
        return is_large, bool(_SECONDARY.match(chart.title)), bool(group), natural(chart.title)

    return sorted(charts, key=place)


def leading(charts: list[Chart], points: Counter[Metric]) -> list[int]:
    """The charts that the page opens on: the loss, and then scores such as the accuracy."""

    def is_curve(number: int) -> bool:
        return any(points[metric] > 1 for metric in charts[number].metrics)

    def rank(number: int) -> tuple[bool, bool, bool, int]:
        title, metrics = charts[number]
        is_validated = any(metric.split == VALIDATION for metric in metrics)
        return bool(_SECONDARY.match(title)), not is_curve(number), not is_validated, len(title)

    losses = [n for n, chart in enumerate(charts) if _LOSS.search(chart.title)]
    scores = [
        number
        for number, (title, _) in enumerate(charts)
        if _SCORE.search(title) and not (_LOSS.search(title) or _SECONDARY.match(title))
    ]
    chosen = sorted(losses, key=rank)[:1] + sorted(scores, key=rank)[:_MOST_SCORES]
    # A final result is a single point, which the table shows better.
    return list(filter(is_curve, chosen)) or chosen or list(range(len(charts))[:1])


def tabled(charts: list[Chart], leading: list[int]) -> list[int]:
    """The charts whose last values the table has at first."""
    others = [number for number, chart in enumerate(charts) if not _SECONDARY.match(chart.title)]
    return list(dict.fromkeys(leading + others))[:_MOST_IN_THE_TABLE]


def is_loss(chart: Chart) -> bool:
    """Whether lower is known to be better."""
    return _LOSS.search(chart.title) is not None


def natural(name: str) -> list[str]:
    """A key that sorts `layer2` before `layer10`."""
    pieces = re.split(r"([0-9]+)", name.lower())
    return [piece.zfill(20) if place % 2 else piece for place, piece in enumerate(pieces)]


def _group(title: str) -> str:
    return title.partition("/")[0] if "/" in title else ""
