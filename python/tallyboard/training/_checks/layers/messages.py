"""The findings of the layer checks: one warning for each fault, and one note about the start."""

from tallyboard._reading.listener import some
from tallyboard._snapshot.finding import NOTE, WARNING, Finding
from tallyboard._snapshot.rows import ACTIVATIONS, GRADIENTS, WEIGHTS
from tallyboard.training._checks.layers import rules
from tallyboard.training._checks.layers.verdict import Onset, Score
from tallyboard.training._checks.names import INHERITED

PARTS = {ACTIVATIONS: "output", WEIGHTS: "weights", GRADIENTS: "gradient"}
_LARGE_GRADIENT = rules.MAGNITUDE, GRADIENTS

_LOWER_RATE = "Lower the learning rate or add weight decay, and look at the layer's code and input."
# What each fault does to training, and its usual fix if no jump of the weights explains it.
_ADVICE = {
    rules.UPDATE: (
        "Such steps overwrite what the layer has learnt.",
        "Lower the learning rate of its group, or clip the gradients.",
    ),
    rules.OUTLIER: ("It drowns the other channels in later layers and norms.", _LOWER_RATE),
    rules.DEAD: (
        "Dead units pass no gradient, and so seldom recover.",
        "Go back to a checkpoint with a lower learning rate, or use a leaky activation.",
    ),
    rules.GROWTH: ("Later layers saturate or overflow on such values.", _LOWER_RATE),
    rules.MAGNITUDE: ("float16 overflows at 65,504.", _LOWER_RATE),
    rules.ZEROS: (
        "Later layers get almost no signal.",
        "Go back to a checkpoint with a lower learning rate, and look at masks and dropout.",
    ),
    rules.SHRINKAGE: ("The layer has lost what it had learnt.", _LOWER_RATE),
    rules.VANISHING: (
        "The layer has all but stopped learning.",
        "Look for a saturated activation or softmax after it, and lower the learning rate.",
    ),
}


def of_alarm(score: Score, onset: Onset, step: int) -> Finding:
    """The warning about the alarm that has caused the others."""
    effect, fix = _ADVICE[score.rule]
    layers = [score.key.layer]
    if onset.jumped is not None:
        layers.insert(0, onset.jumped.layer)
        fix = (
            f"{onset.jumped.name!r} has changed by more than the optimizer's steps explain. "
            "Look for code that writes to it, and go back to a checkpoint."
        )
    message = f"at step {step}, {_seen(score)} up to step {onset.usual_step}. {effect} {fix}"
    return Finding(score.rule.name, WARNING, ", ".join(dict.fromkeys(layers)), step, message)


def of_inheritance(inherited: list[list[Score]], step: int) -> Finding:
    """The note about what looked bad at the first measurement."""
    parts = []
    for first, *others in inherited:
        more = f" and {len(others):,} more" if others else ""
        part = "the gradient of " if (first.rule, first.key.kind) == _LARGE_GRADIENT else ""
        parts.append(f"{first.rule.title} in {part}{first.key.label!r} ({first.amount}){more}")
    message = (
        f"The model had these at its first measurement, at step {step}: {'; '.join(parts)}. "
        "That is common in pretrained models, so only a change will raise an alarm."
    )
    worst = [scores[0] for scores in inherited] + [each for scores in inherited for each in scores]
    layers = dict.fromkeys(score.key.layer for score in worst)
    return Finding(INHERITED, NOTE, some(layers, len(layers)), step, message)


def _seen(score: Score) -> str:
    rule, key, value, level, usual, _, channel = score
    tensor = f"the {PARTS[key.kind]} of {key.label!r}"
    if rule is rules.DEAD or rule is rules.ZEROS:
        share = f"{value:.0%} of the {'channels' if rule is rules.DEAD else 'values'} in {tensor}"
        return f"{share} are zero for the whole batch, against at most {1 - 1 / usual:.0%}"
    if rule is rules.SHRINKAGE:
        return f"the RMS of {tensor} is {value:.3g}, against {1 / usual:.3g}"
    if rule is rules.VANISHING:
        return (
            f"{tensor} is {value:.3g} times the model's largest, against at least {1 / usual:.3g}"
        )
    now = {
        rules.UPDATE: f"one update changes {tensor} by {level:.3g} times their size",
        rules.OUTLIER: f"channel {channel} of {tensor} is {level:.3g} times as high as is typical",
        rules.GROWTH: f"the RMS of {tensor} is {level:.3g}",
        rules.MAGNITUDE: f"the largest magnitude in {tensor} is {level:.3g}",
    }
    return f"{now[rule]}, against at most {usual:.3g}"
