"""What a tag's name says about comparing it."""

import re
from collections.abc import Collection

from tallyboard._analysis.splits import TESTING, VALIDATION, split_named

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_OF_THE_MACHINE = frozenset(
    {"time", "times", "timer", "timers", "timing", "timings", "runtime", "walltime", "wallclock"}
    | {"duration", "elapsed", "eta", "latency", "seconds", "second", "secs", "sec", "ms", "hours"}
    | {"speed", "throughput", "perf", "fps", "sps", "tps", "wps", "ups", "mfu", "tflops"}
    | {"memory", "mem", "ram", "vram", "rss", "gb", "gib", "mb", "mib", "utilization", "util"}
    | {"timestamp", "wall", "system"}
)
_MORE_OF_THE_MACHINE = re.compile(r"(/|per.)s\b|DeviceStatsMonitor", re.IGNORECASE)
# A metric may have one of those words in its name, such as MS-SSIM or a loss over time.
_OF_THE_MODEL = frozenset({"loss", "ssim", "accuracy", "acc", "reward", "weight", "bias"})
_OF_A_TENSOR = re.compile(r"weight(?!.?decay)|bias|grad|param|update_ratio|activation", re.I)
_TRAINING_LOSSES = frozenset({"loss", "train/loss", "trainer/loss"})
_LEARNING_RATE = re.compile(r"(^|/)(lr|learning.?rate)($|[/-]|_\d)", re.IGNORECASE)
# The share of unchanged weights counts roundings, so it differs wherever they do.
_SUMMARIES = "_overview/", "flight_recorder/", "unchanged_share"
_MONITORS_TENSORS = (
    *("weights/", "gradients/", "activations/", "activation_gradients/", "not_finite/"),
    *("gradient_norm/", "weight_mean/", "weight_std/", "update_ratio/"),
)


def _words(tag: str) -> set[str]:
    return {word.lower() for word in _WORDS.findall(tag)}


def is_timing_or_memory(tag: str) -> bool:
    """Whether the values depend on the machine, and so differ between any two runs."""
    if tag.startswith(_MONITORS_TENSORS) or (words := _words(tag)) & _OF_THE_MODEL:
        return False
    return bool(words & _OF_THE_MACHINE or _MORE_OF_THE_MACHINE.search(tag))


def is_loss(tag: str) -> bool:
    """Whether it is a loss, and not the scale or the weight of one."""
    words = _words(tag)
    return "loss" in words and not words & {"scale", "scaler", "weight", "coef"}


def is_learning_rate(tag: str) -> bool:
    """Whether it is one, as in "train/lr", "lr-AdamW/pg1" or "LearningRate"."""
    return _LEARNING_RATE.search(tag) is not None


def is_of_an_evaluation(run: str, tag: str) -> bool:
    """Whether the tag or its directory names a validation or a test."""
    words = _words(tag) | _words(run.rpartition("/")[2])
    return not {VALIDATION, TESTING}.isdisjoint(map(split_named, words))


def is_of_one_tensor(tag: str) -> bool:
    """Whether it describes weights, gradients or activations."""
    return not is_loss(tag) and _OF_A_TENSOR.search(tag) is not None


def is_of_gradients(tag: str) -> bool:
    """Whether it describes one gradient, or all of them."""
    return is_of_one_tensor(tag) and "grad" in tag.lower()


def job_means(tags: Collection[str]) -> set[str]:
    """The mean loss that a transformers Trainer logs at its end, if the losses are there too."""
    has_losses = not _TRAINING_LOSSES.isdisjoint(tags)
    return {"train/train_loss", "trainer/train_loss"}.intersection(tags) if has_losses else set()


def is_monitors_summary(tag: str) -> bool:
    """Whether a Monitor worked it out from other tags."""
    return tag.startswith(_SUMMARIES)


def is_monitors_tensor(tag: str) -> bool:
    """Whether a Monitor measured it on a tensor that also gets a fingerprint."""
    return tag.startswith(_MONITORS_TENSORS) or tag == "batch_size"
