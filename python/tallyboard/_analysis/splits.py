"""Tells from a name whether a curve is of training, validation or testing."""

import re

TRAINING, VALIDATION, TESTING = "training", "validation", "testing"

_SPLITS = {
    **dict.fromkeys(["train", "training"], TRAINING),
    **dict.fromkeys(["val", "valid", "validation", "eval", "evaluation", "dev"], VALIDATION),
    **dict.fromkeys(["test", "testing"], TESTING),
}
_SEPARATORS = re.compile(r"([/_ .-]+)")
# Lightning adds these to a metric that it logs both at each step and at each epoch.
_PERIOD = re.compile(r"_(step|epoch)$")


def split_named(word: str) -> str:
    """The split that a word names, or ""."""
    return _SPLITS.get(word.lower(), "")


def without_split(tag: str) -> tuple[str, str]:
    """For `eval/loss`, `val_loss` or `loss/valid`: "loss" and `VALIDATION`."""
    pieces = _SEPARATORS.split(tag)
    for place in range(0, len(pieces), 2) if len(pieces) > 1 else ():
        if split := split_named(pieces[place]):
            start = max(place - 1, 0)
            rest = "".join(pieces[:start] + pieces[start + 2 :])
            return _PERIOD.sub("", rest), split
    return tag, ""
