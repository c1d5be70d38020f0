"""Pairs of runs, and what the verdict on each must be."""

from collections.abc import Iterator
from dataclasses import dataclass

from scoreboard.comparing import later_changes  # noqa: F401  # It adds to BUGS.
from scoreboard.comparing.changes import BUGS
from scoreboard.comparing.models import SUBJECTS

HARMLESS, OUTSIDE = "Harmless changes", "Faults outside the layers"
ALONE, BESIDE = "float32 bugs, alone", "float32 bugs, beside another kernel"
BFLOAT16, WITH_NOISE = "bfloat16 bugs against float32", "The same with --noise"
BOTH_BFLOAT16 = "bfloat16 bugs against bfloat16"
# In the other groups, rounding hides some bugs.
REQUIRED = HARMLESS, OUTSIDE, ALONE, BESIDE

_OF_BOTH = [
    *("wrong_epsilon", "transposed_weight", "lost_bias", "scale_off_by_5_percent"),
    *("output_left_in_a_buffer", "input_gradient_times_1_2", "straight_through"),
    "transposed_weight_gradient",
]
_OF_TRANSFORMERS = ["other_gelu", "silu", "shifted_positions", "doubled_weight_gradient"]
_OF_RESNETS = ["leaky_relu", "norm_in_eval_mode", "other_padding", "detached_weight"]


@dataclass(frozen=True)
class Case:
    """`a`, `b` and `noise` are the changes of three runs. `kind` is None if `b` is harmless."""

    group: str
    subject: str
    a: tuple[str, ...]
    b: tuple[str, ...]
    kind: str | None = None
    step: int = 0
    layer: str = ""
    noise: tuple[str, ...] | None = None
    exact: bool = False

    def __str__(self) -> str:
        shared = f" with {' + '.join(self.a)}" * bool(self.a)
        changes = " + ".join(self.b[len(self.a) :])
        return f"{self.subject}{shared}: {changes}" + " with --noise" * bool(self.noise)

    def is_right(self, result) -> bool:
        if self.kind is None:
            return result.verdict != "different"
        is_layer = not self.layer or self.layer in (
            result.name,
            str(result.name).rpartition(".")[0],
        )
        # Where drift hides a wrong update, the optimizer's state still tells of it.
        kind = "weights" if "optimizer/state/" in str(result.name) else result.kind
        found = result.verdict, kind, result.step
        return is_layer and found == ("different", self.kind, self.step)


def bug_case(group, subject, name, beside=(), common=(), noise=None) -> Case:
    kind, role, step = BUGS[name]
    layer = SUBJECTS[subject].layers[role]
    return Case(group, subject, common, (*common, *beside, name), kind, step, layer, noise)


def cases_of(subject: str) -> Iterator[Case]:
    """The cases on which the rule was tuned."""
    is_resnet = "resnet" in subject
    kernel = "channels_last" if is_resnet else "attention_kernel"
    for change in "two_threads", kernel, "compiled", "checkpointing", "bfloat16", "resumed":
        yield Case(HARMLESS, subject, (), (change,))
    splittable = ("fixed_batch_norm",) * is_resnet
    yield Case(HARMLESS, subject, splittable, (*splittable, "fsdp2"))
    for name in _OF_BOTH + (_OF_RESNETS if is_resnet else _OF_TRANSFORMERS):
        yield bug_case(ALONE, subject, name)
        yield bug_case(BESIDE, subject, name, (kernel,))
        yield bug_case(BFLOAT16, subject, name, ("bfloat16",))
        yield bug_case(BOTH_BFLOAT16, subject, name, common=("bfloat16",))
        # With another kernel, the harmless run is not just the same run without the bug.
        yield bug_case(WITH_NOISE, subject, name, ("bfloat16",), noise=("bfloat16", kernel))
    yield Case(HARMLESS, subject, (), ("bfloat16",), noise=("bfloat16", kernel))
    for beside in (), (kernel,):
        yield Case(OUTSIDE, subject, (), (*beside, "swapped_batch"), "inputs", 1)
        yield Case(OUTSIDE, subject, (), (*beside, "lost_optimizer_state"), "weights", 2)
    matrix = SUBJECTS[subject].layers["matrix"]
    yield Case(OUTSIDE, subject, (), ("flipped_bit",), "weights", 1, matrix, exact=True)


def later_cases() -> Iterator[Case]:
    """Written after the limits had been fixed: a third model, and other changes and bugs."""
    kernel, layout = "attention_kernel", "channels_last"
    for case in cases_of("distilgpt2"):
        if case.group in (HARMLESS, BESIDE, OUTSIDE) and not {"compiled", "fsdp2"} & {*case.b}:
            yield case
    for subject, common, change in [
        ("small-transformer", "long", kernel),
        ("small-transformer", "long", "bfloat16"),
        ("small-transformer", "long", "accumulation"),
        ("small-transformer", "long every_tenth_step", kernel),
        ("small-transformer", "long only_curves", kernel),
        ("small-transformer", "muon", kernel),
        ("small-transformer", "muon", "accumulation"),
        ("small-transformer", "", "ddp"),
        ("small-transformer", "", "float16"),
        ("small-resnet", "long", layout),
        ("small-resnet", "long every_tenth_step", layout),
        ("small-resnet", "long only_curves", layout),
        ("small-resnet", "adam useless_biases long", layout),
        ("resnet18", "adam useless_biases", layout),
        ("resnet18", "adam useless_biases", "two_threads"),
        ("resnet18", "adam fixed_batch_norm", "accumulation"),
        ("resnet18", "clipping", layout),
        ("minilm", "dropout", kernel),
        ("minilm", "dropout", "checkpointing"),
        ("minilm", "lora adam", kernel),
        ("minilm", "lora adam", "bfloat16"),
        ("minilm", "", "accumulation"),
        ("minilm", "", "ddp"),
        ("minilm", "", "fused_optimizer"),
        ("minilm", "", "bfloat16_weights"),
        ("minilm", "bfloat16_weights", kernel),
        ("distilgpt2", "", "accumulation"),
    ]:
        yield Case(HARMLESS, subject, (*common.split(),), (*common.split(), change))
    for subject, beside in ("minilm", kernel), ("resnet18", layout):
        own = ["unbiased_variance", "detached_variance"]
        for name in [
            *("stale_weight", "one_channel_lost", "last_sample_gets_no_gradient"),
            *("weight_gradient_of_the_step_before", "left_out_of_the_optimizer"),
            *(["average_for_maximum"] if beside == layout else own),
        ]:
            yield bug_case(BESIDE, subject, name, (beside,))
        yield Case(OUTSIDE, subject, (), (beside, "gradients_pile_up"), "gradients", 1)
    yield bug_case(BESIDE, "resnet18", "doubled_weight_gradient", (layout,), ("clipping",))
