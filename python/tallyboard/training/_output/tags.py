"""TensorBoard's tags for a snapshot."""

from typing import Any, TypeAlias

from tallyboard import _native
from tallyboard._histogram.value import wrap
from tallyboard._snapshot import rows
from tallyboard._snapshot.rows import ACTIVATION_GRADIENTS, ACTIVATIONS
from tallyboard._snapshot.snapshot import Snapshot

# Floats, histograms, images and texts, by tag.
Values: TypeAlias = dict[str, Any]


def values_of(snapshot: Snapshot) -> Values:
    """All that is logged of a snapshot, but for the overview."""
    values = _of_rows(snapshot) if snapshot.rows else {}
    singles = {
        "inputs": snapshot.images,
        "total_gradient_norm": snapshot.total_gradient_norm,
        "total_gradient_norm_before_clipping": snapshot.total_gradient_norm_before_clipping,
        "unchanged_share": snapshot.unchanged_share,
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


def _of_rows(snapshot: Snapshot) -> Values:
    values: Values = {}
    for key, row in snapshot.in_model_order():
        kind, name, _ = key
        if (stats := row.stats) is not None:
            histogram, topic = row.histogram, ACTIVATIONS if kind == ACTIVATION_GRADIENTS else kind
            if stats.not_finite:
                values[f"not_finite/{key.tag}"] = float(stats.not_finite)
                histogram = histogram and _without_bad_counts(histogram, stats)
            if histogram is not None and stats.num and topic in row.topics:
                values[key.tag] = wrap(histogram)
            if "gradient_norms" in row.topics:
                values[f"gradient_norm/{name}"] = rows.norm(stats)
            if "weight_statistics" in row.topics and stats.num:
                mean, std = rows.mean_and_std(stats)
                values[f"weight_mean/{name}"], values[f"weight_std/{name}"] = mean, std
        if row.update_ratio is not None and "update_ratios" in row.topics:
            values[f"update_ratio/{name}"] = row.update_ratio
    return values


def _without_bad_counts(
    histogram: _native.Histogram, stats: _native.Statistics
) -> _native.Histogram:
    """The writer would warn of each histogram that counts NaN, and one warning is enough."""
    finite = _native.Statistics(stats.min, stats.max, stats.num, stats.sum, stats.sum_squares)
    return _native.Histogram(histogram.edges, histogram.counts, finite)
