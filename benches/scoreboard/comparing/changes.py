"""Harmless changes and bugs. Each is a function that alters a `Training`."""

import functools
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

CHANGES = {}
BUGS = {}


class Expected(NamedTuple):
    """What the verdict on a bug must name: the layer with this role, or one of its parameters."""

    kind: str
    role: str
    step: int = 0


def change(function):
    CHANGES[function.__name__] = function
    return function


def bug(*expected):
    def register(function):
        BUGS[function.__name__] = Expected(*expected)
        return change(function)

    return register


def blocks_of(training):
    return [m for m in training.model.modules() if type(m).__name__ == training.subject.block]


def replace_forward(layer, forward):
    """`forward` gets the layer's own forward function, and the input."""
    layer.forward = functools.partial(forward, layer.forward)


def with_weight(layer, alter):
    """The layer computes with an altered weight, and the parameter stays as it is."""

    def forward(_, x):
        if isinstance(layer, nn.Conv2d):
            return layer._conv_forward(x, alter(layer.weight), layer.bias)
        weight = alter(layer.weight)
        # GPT-2 stores its matrices the other way round.
        return functional.linear(
            x, weight if isinstance(layer, nn.Linear) else weight.T, layer.bias
        )

    replace_forward(layer, forward)


class WrongBackward(torch.autograd.Function):
    """Passes a tensor on, and alters its gradient."""

    @staticmethod
    def forward(context, tensor, alter):
        context.alter = alter
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return context.alter(gradient), None


# Harmless changes.


@change
def two_threads(training):
    training.threads = 2


@change
def attention_kernel(training):
    training.contexts.append(lambda: sdpa_kernel(SDPBackend.MATH))


@change
def channels_last(training):
    training.model.to(memory_format=torch.channels_last)


@change
def compiled(training):
    training.model = torch.compile(training.model)


@change
def checkpointing(training):
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

    blocks = blocks_of(training)
    checkpoint_wrapper.apply_activation_checkpointing(training.model, check_fn=blocks.__contains__)


@change
def bfloat16(training):
    training.contexts.append(lambda: torch.autocast("cpu", torch.bfloat16))


@change
def fsdp2(training):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for part in [*blocks_of(training), training.model]:
        fully_shard(part, mesh=mesh)


@change
def fixed_batch_norm(training):
    """BatchNorm over half a batch computes something else, so a split batch needs this."""
    for layer in training.model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval()


@change
def resumed(training):
    training.resume_at = 2


# Bugs of the forward pass.


@bug("activations", "first norm")
def wrong_epsilon(training):
    training.layer("first norm").eps = 1e-3 if "pool" in training.subject.layers else 1e-6


@bug("activations", "activation")
def other_gelu(training):
    exact = type(training.layer("activation")).__name__ == "NewGELUActivation"
    form = "none" if exact else "tanh"
    replace_forward(training.layer("activation"), lambda _, x: functional.gelu(x, approximate=form))


@bug("activations", "activation")
def silu(training):
    replace_forward(training.layer("activation"), lambda _, x: functional.silu(x))


@bug("activations", "activation")
def leaky_relu(training):
    replace_forward(training.layer("activation"), lambda _, x: functional.leaky_relu(x))


@bug("activations", "matrix")
def transposed_weight(training):
    with_weight(training.layer("matrix"), lambda weight: weight.transpose(-1, -2))


@bug("activations", "biased")
def lost_bias(training):
    layer = training.layer("biased")
    replace_forward(layer, lambda forward, x: forward(x) - layer.bias)


@bug("activations", "late matrix")
def scale_off_by_5_percent(training):
    replace_forward(training.layer("late matrix"), lambda forward, x: forward(x) * 1.05)


@bug("activations", "positions")
def shifted_positions(training):
    replace_forward(training.layer("positions"), lambda forward, x: forward(x + 1))


@bug("activations", "norm")
def norm_in_eval_mode(training):
    training.layer("norm").eval()


@bug("activations", "matrix")
def other_padding(training):
    training.layer("matrix").padding_mode = "replicate"


@bug("activations", "late matrix", 2)
def output_left_in_a_buffer(training):
    """From the third step on, one sample's output is that of the step before."""
    outputs = []

    def forward(forward, x):
        outputs.append(forward(x))
        if training.step < 2:
            return outputs[-1]
        return torch.cat([outputs[-2][:1].detach(), outputs[-1][1:]])

    replace_forward(training.layer("late matrix"), forward)


# Bugs of the backward pass alone. A wrong gradient for a layer's input first shows at the output
# of the layer before.


@bug("gradients", "before late matrix")
def input_gradient_times_1_2(training):
    def forward(forward, x):
        return forward(WrongBackward.apply(x, lambda gradient: 1.2 * gradient))

    replace_forward(training.layer("late matrix"), forward)


@bug("gradients", "before activation")
def straight_through(training):
    def forward(forward, x):
        return forward(x.detach().clone()) + (x - x.detach())

    replace_forward(training.layer("activation"), forward)


@bug("gradients", "matrix")
def transposed_weight_gradient(training):
    def alter(weight):
        return WrongBackward.apply(weight, lambda gradient: gradient.transpose(-1, -2))

    with_weight(training.layer("matrix"), alter)


@bug("gradients", "late matrix")
def doubled_weight_gradient(training):
    training.layer("late matrix").weight.register_hook(lambda gradient: 2 * gradient)


@bug("gradients", "matrix")
def detached_weight(training):
    with_weight(training.layer("matrix"), torch.Tensor.detach)


# Faults outside the layers.


@change
def swapped_batch(training):
    batch = training.batch
    training.batch = lambda step: batch({1: 2, 2: 1}.get(step, step))


@change
def lost_optimizer_state(training):
    training.resume_at, training.keeps_optimizer_state = 2, False


@change
def flipped_bit(training):
    def flip():
        if training.step == 1:
            training.layer("matrix").weight.data.view(torch.int32).view(-1)[7] ^= 1

    training.after_update.append(flip)
