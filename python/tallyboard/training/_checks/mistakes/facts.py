"""What the probes see of a batch that is inspected, as plain data.

A number from a tensor is a `Later`, since it may still be on a device. A check calls one only in
`see_values`, by when it has arrived.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

Later: TypeAlias = Callable[[], float]


class Parameter(NamedTuple):
    """A parameter of the model. A hidden one is in an attribute that torch does not look into."""

    layer: str
    size: int
    is_trainable: bool
    has_16_bits: bool
    is_hidden: bool
    # Whether its layer is in eval mode.
    is_evaluating: bool


class Optimizer(NamedTuple):
    """An optimizer, the model's parameters that it holds, and how many other tensors."""

    key: int
    name: str
    parameters: frozenset[str]
    foreign: int


class Gradients(NamedTuple):
    """What a backward pass did to the model's parameters."""

    # Those that its graph leads to, and those that have a gradient after it.
    reached: frozenset[str]
    present: frozenset[str]
    # Only of those that the request names.
    norms: dict[str, Later]
    # A function that takes logits and the function whose output it was given.
    squashed_twice: tuple[str, str] | None


class Backward(NamedTuple):
    """A backward pass. The norms are those of a few gradients, which stand for the model's."""

    before: Later
    after: Later
    # Whether the model has dropout or batch norm, and is in eval mode throughout.
    is_in_eval_mode: bool
    gradients: Gradients | None


class Unscaling(NamedTuple):
    """The gradients just before a GradScaler divides them by `scale`."""

    norm: Later
    total_norm: Later
    largest: Later
    scale: Later


class Rounding(NamedTuple):
    """The share of 16-bit weights with a gradient that a step left as they were."""

    unchanged_share: Later
    dtype: str


class Step(NamedTuple):
    """An optimizer's step, and the way of its gradients since the step before.

    All norms but `total_norm` are those of the same few gradients.
    """

    optimizer: int
    name: str
    # As the step before left them. None if that was not seen, or if they are other tensors now.
    left: Later | None
    before_each_backward: list[Later]
    # After the last backward pass; None if there was none.
    filled: Later | None
    unscaling: Unscaling | None
    total_norm: Later
    tensors_with_gradient: int
    # Each group's rate, where it is a number on the host.
    rates: list[float | None]
    # The highest rate that a scheduler has noted in the groups, or 0.
    scheduled_peak: float
    rounding: Rounding | None
    # An epsilon that is added to a state in float16.
    float16_epsilon: float | None
    has_made_its_state: bool


class Leftover(NamedTuple):
    """The norm of a few gradients as a step left them, and before the next backward pass."""

    left: Later
    afterwards: Later


class Scale(NamedTuple):
    """The values of the first input that holds floats."""

    least: Later
    most: Later
    mean: Later
    deviation: Later
    is_image: bool


class LayerCall(NamedTuple):
    """A module's call, noted at its end."""

    name: str
    # None inside an autograd function, such as a reentrant checkpoint, where that is hidden.
    has_autograd: bool | None
    # Its own parameters, tied ones too.
    parameters: tuple[str, ...]
    # The number of vectors in its output.
    rows: int | None


class Comparison(NamedTuple):
    """This rank and a peer at one step."""

    step: int
    ranks: tuple[int, int]
    replicated: int
    differing: list[str]
    # A checksum of each one's inputs, if the two are meant to train on different data.
    inputs: tuple[int, int] | None


class ValidationPass(NamedTuple):
    """A call of the model that a validation report belongs to."""

    # The layers with dropout or running statistics that were in training mode.
    dropouts: list[str]
    norms: list[str]
    scale: Scale | None


class Trace(NamedTuple):
    """Asks which of the layers `sources` have a part in the output of any of `sinks`."""

    sources: frozenset[str]
    sinks: frozenset[str]
    # How many calls of sinks a batch has. The trace ends with the last.
    sink_calls: int


class Request(NamedTuple):
    """What the checks want to know of the coming batch."""

    # Without this, only a few gradients and the optimizers' steps are followed.
    is_thorough: bool
    # The parameters whose gradients' norms are not wanted.
    settled: frozenset[str]
    looks_for_optimizers: bool
    wants_layers: bool
    trace: Trace | None


@dataclass
class Inspection:
    """What happened between two reports."""

    is_thorough: bool = False
    step: int = 0
    # How many steps the Monitor has seen, this one included.
    age: int = 0
    # Whether the batch before this one was inspected too.
    follows: bool = False
    backwards: list[Backward] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    # Whether an unknown optimizer stepped with gradients, for tensors that are not the model's.
    has_foreign_step: bool = False
    leftovers: list[Leftover] = field(default_factory=list)
    validation: ValidationPass | None = None
    # The fields below are filled only in a thorough inspection.
    parameters: dict[str, Parameter] = field(default_factory=dict)
    optimizers: list[Optimizer] = field(default_factory=list)
    checksums: dict[str, Later] = field(default_factory=dict)
    input_checksums: list[Later] = field(default_factory=list)
    scale: Scale | None = None
    was_called_in_training_mode: bool = False
    # The frozen batch norms whose running statistics have moved.
    drifting_norms: list[str] = field(default_factory=list)
    calls: list[LayerCall] = field(default_factory=list)
    # The answer to a `Trace`.
    flowing: set[str] | None = None
    comparisons: list[Comparison] = field(default_factory=list)
