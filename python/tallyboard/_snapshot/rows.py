"""The measures of one tensor, and the key that says which tensor it was."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tallyboard import _native

ACTIVATIONS = "activations"
ACTIVATION_GRADIENTS = "activation_gradients"
GRADIENTS = "gradients"
# One rank's part of a sharded gradient. Only the flight recorder has these.
LOCAL_GRADIENTS = "local_gradients"
WEIGHTS = "weights"

FORMAT_LOSSES = "float16_underflow", "float16_overflow", "e4m3_underflow", "e5m2_underflow"


class Key(NamedTuple):
    """A layer's output or its gradient, or a parameter or its gradient. Calls count from 1."""

    kind: str
    name: str
    call: int = 1

    @property
    def label(self) -> str:
        """The name, with the call if it is not the first."""
        return self.name if self.call == 1 else f"{self.name}/call_{self.call}"

    @property
    def tag(self) -> str:
        """What the tensor is called in TensorBoard and in warnings."""
        return f"{self.kind}/{self.name if self.call == 1 else self.label}"

    @property
    def layer(self) -> str:
        """The module that made or owns the tensor."""
        if self.kind in (ACTIVATIONS, ACTIVATION_GRADIENTS):
            return self.name
        return _owner(self.name)


class Precision(NamedTuple):
    """The share of zeros, and what narrower number formats would lose.

    `losses` has a share of the non-zero values for each of `FORMAT_LOSSES`. It is empty if all
    values are zero.
    """

    zero_share: float
    losses: tuple[float, ...]


class Channels(NamedTuple):
    """The share of an output's channels that are all zero, and its highest channel.

    `outlier_ratio` is that channel's peak over the peak of the channel a tenth of the way down the
    ranking. It is None if the second is zero, or the first is not finite. `peaks` has each
    channel's largest magnitude as a float32.
    """

    dead_share: float
    outlier_ratio: float | None
    outlier_channel: int
    peaks: bytes


class Size(NamedTuple):
    """The flight recorder's cheap measures. One NaN or infinity spoils them."""

    norm: float
    # These two are for outputs only.
    largest: float = math.nan
    elements: int = 0

    def joined(self, other: "Size") -> "Size":
        """The size of two outputs together."""
        elements = self.elements + other.elements
        if math.isnan(self.norm + other.norm):
            return Size(math.nan, math.nan, elements)
        return Size(math.hypot(self.norm, other.norm), max(self.largest, other.largest), elements)


@dataclass(slots=True)
class Row:
    """The measures of one tensor. Those that were not asked for are None."""

    # The names from the Monitor's `skip` option that this row is to be logged under.
    topics: frozenset[str] = frozenset()
    stats: _native.Statistics | None = None
    histogram: _native.Histogram | None = None
    precision: Precision | None = None
    channels: Channels | None = None
    # The norm of the optimizer's change to a weight, over the norm of the new value.
    update_ratio: float | None = None
    # The share of a weight's values that this change left as they were.
    unchanged_share: float | None = None
    size: Size | None = None
    # Whether a parameter has two or more dimensions.
    is_matrix: bool = False
    # Whether an output's layer has trainable parameters of its own.
    is_trained: bool = False


@lru_cache(maxsize=1 << 14)
def _owner(parameter: str) -> str:
    owner, found, _ = parameter.partition(".parametrizations.")
    end = max(parameter.rfind("."), parameter.rfind("/"), 0)
    return owner if found else parameter[:end] or parameter


def norm(stats: _native.Statistics) -> float:
    """The 2-norm of all values, so that one NaN or infinity spoils it."""
    if stats.not_finite:
        return math.nan if stats.nan_count else math.inf
    return math.sqrt(stats.sum_squares)


def rms(stats: _native.Statistics) -> float:
    """The root mean square of the finite values; zero if there are none."""
    return math.sqrt(stats.sum_squares / (stats.num or 1))


def mean_and_std(stats: _native.Statistics) -> tuple[float, float]:
    """The mean and the population standard deviation of the finite values, which must exist."""
    mean = stats.sum / stats.num
    return mean, math.sqrt(max(stats.sum_squares / stats.num - mean * mean, 0.0))
