"""What a Monitor records of a step so that two runs can be compared."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tallyboard._snapshot.rows import Key

# Two more kinds of tensor, which have only fingerprints.
STARTING_WEIGHTS = "starting_weights"
INPUTS = "inputs"

SKETCH_LENGTH = 64

Setting: TypeAlias = bool | int | float | str | None


class Fingerprint(NamedTuple):
    """A few numbers that tell whether two tensors are identical, and how far apart they are."""

    shape: tuple[int, ...]
    # Such as "float32", "bfloat16" or "int64".
    dtype: str
    checksum: int
    # NaN and infinities count as zero in the sketch and the norm.
    sketch: NDArray[np.float64]
    norm: float
    not_finite: int = 0

    def is_identical_to(self, other: "Fingerprint") -> bool:
        """Whether the tensors have the same shape, dtype and bits."""
        return self[:3] == other[:3]

    def distance_to(self, other: "Fingerprint") -> float:
        """An estimate of the 2-norm of the difference of two tensors that have one shape."""
        return math.hypot(*(self.sketch - other.sketch).tolist())


@dataclass
class FingerprintedStep:
    """The fingerprints of one step, and the circumstances that it ran in."""

    step: int
    # In the order of computation. A layer's calls are counted over all of the step's batches.
    tensors: dict[Key, Fingerprint] = field(default_factory=dict)
    # How often the model was called: more than once with micro-batches.
    forward_passes: int = 0
    # Such as "class" and "group_0/lr". With several optimizers, names start with "0/", "1/" etc.
    optimizer: dict[str, Setting] = field(default_factory=dict)
    # Whether each module was in training mode. The model itself has the name "".
    modes: dict[str, bool] = field(default_factory=dict)
    # For each generator, a hash of its state at the start of the first forward pass.
    random_state: dict[str, str] = field(default_factory=dict)
    # Library versions, and settings of torch that change its rounding.
    environment: dict[str, Setting] = field(default_factory=dict)
    data_parallel_ranks: int = 1
    # A step that is reported several times is stored in parts, which count from zero.
    part: int = 0

    def extend(self, later: "FingerprintedStep") -> None:
        """Adds the step's next part. The circumstances stay those that were seen first."""
        self.tensors |= later.tensors
        self.forward_passes += later.forward_passes
        self.optimizer = later.optimizer | self.optimizer
        self.modes = self.modes or later.modes
        self.random_state = self.random_state or later.random_state
        self.part = later.part
