"""TensorBoard's tags for a snapshot."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from tallyboard import _native
from tallyboard._histogram.value import wrap
from tallyboard._snapshot import rows
from tallyboard._snapshot.rows import ACTIVATION_GRADIENTS, ACTIVATIONS, GRADIENTS, WEIGHTS
from tallyboard._snapshot.snapshot import Snapshot

# Floats, histograms, images and texts, by tag.
Values: TypeAlias = dict[str, Any]
_Pairs: TypeAlias = Iterator[tuple[str, Any]]


def values_of(snapshot: Snapshot) -> Values:
    """All that is logged of a snapshot, but for the overview."""
    values = dict(_of_rows(snapshot)) if snapshot.rows else {}
    singles = {
        "inputs": snapshot.images,
        "total_gradient_norm": snapshot.total_gradient_norm,
        "total_gradient_norm_before_clipping": snapshot.total_gradient_norm_before_clipping,
        "batch_size": None if snapshot.batch_size is None else float(snapshot.batch_size),
    }
    values |= {tag: value for tag, value in singles.items() if value is not None}
    groups: dict[str, dict[Any, float]] = {
        "learning_rate": snapshot.learning_rates,
        "speed": snapshot.speed,
        "memory": snapshot.memory,
        "scaler": snapshot.scaler,
    }
    for group, numbers in groups.items():
        values |= {f"{group}/{name}": number for name, number in numbers.items()}
    return values | logged_metrics(snapshot)


def logged_metrics(snapshot: Snapshot) -> Values:
    """The user's metrics, under their own names."""
    metrics = snapshot.metrics.items()
    return {name: value for name, value in metrics if name not in snapshot.unlogged_metrics}


def _of_rows(snapshot: Snapshot) -> _Pairs:
    for kind in (ACTIVATIONS, ACTIVATION_GRADIENTS, GRADIENTS, WEIGHTS):
        topic = ACTIVATIONS if kind == ACTIVATION_GRADIENTS else kind
        for key, row in snapshot.of_kind(kind):
            if (stats := row.stats) is not None:
                if stats.not_finite:
                    yield f"not_finite/{key.tag}", float(stats.not_finite)
                if row.histogram is not None and stats.num and topic in row.topics:
                    yield key.tag, wrap(_without_bad_counts(row.histogram, stats))
                if "gradient_norms" in row.topics:
                    yield f"gradient_norm/{key.name}", rows.norm(stats)
                if "weight_statistics" in row.topics and stats.num:
                    mean, std = rows.mean_and_std(stats)
                    yield f"weight_mean/{key.name}", mean
                    yield f"weight_std/{key.name}", std
            if row.update_ratio is not None and "update_ratios" in row.topics:
                yield f"update_ratio/{key.name}", row.update_ratio


def _without_bad_counts(
    histogram: _native.Histogram, stats: _native.Statistics
) -> _native.Histogram:
    """The writer would warn of each histogram that counts NaN, and one warning is enough."""
    if not stats.not_finite:
        return histogram
    finite = _native.Statistics(stats.min, stats.max, stats.num, stats.sum, stats.sum_squares)
    return _native.Histogram(histogram.edges, histogram.counts, finite)
