"""What the model and the loss function are given."""

from tallyboard.training._checks.mistakes.check import Check, Verdict
from tallyboard.training._checks.mistakes.facts import Inspection, Scale
from tallyboard.training._checks.mistakes.history import History

_REPEATS = 3
# Inputs are on another scale if their deviations differ by this factor.
_OTHER_SCALE = 3


class SoftmaxTwice(Check):
    """Probabilities that are given to a loss which takes logits."""

    name = "softmax-twice"

    def see(self, seen: Inspection) -> Verdict | None:
        for backward in seen.backwards:
            if backward.gradients is not None and backward.gradients.squashed_twice is not None:
                loss, first = backward.gradients.squashed_twice
                return Verdict(
                    "loss",
                    f"the output of a {first} goes into {loss}, which takes logits and applies a "
                    f"{first} of its own. Its logits then lie between 0 and 1, so the loss cannot "
                    f"come near 0 and the gradients are weak. Remove the first {first}",
                )
        return None


class BatchRepeats(Check):
    """The same input in consecutive steps."""

    name = "batch-repeats"
    _last: tuple[int, list[float]] | None = None
    _steps = 0

    def see_values(self, seen: Inspection) -> Verdict | None:
        if not seen.input_checksums or (self._last is not None and seen.step == self._last[0]):
            return None
        checksums = [checksum() for checksum in seen.input_checksums]
        # Steps that are a whole number of epochs apart may well have the same batch.
        repeats = seen.follows and self._last is not None and checksums == self._last[1]
        self._last, self._steps = (seen.step, checksums), self._steps + 1 if repeats else 1
        if self._steps < _REPEATS:
            return None
        return Verdict(
            "inputs",
            f"the model was given the same input in {self._steps} steps in a row. If that goes on, "
            "it only learns that batch by heart. Unless that is meant, "
            "look for next(iter(loader)) or a random seed inside the loop",
        )


class InputScale(Check):
    """Images that were scaled never or twice, or validation data that is scaled otherwise."""

    name = "input-scale"

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._means: list[float] = []
        self._deviations: list[float] = []

    def see_values(self, seen: Inspection) -> Verdict | None:
        if seen.validation is not None and seen.validation.scale is not None and self._means:
            return self._of_validation(seen.validation.scale)
        if (scale := seen.scale) is None:
            return None
        self._means = [*self._means[-15:], scale.mean()]
        self._deviations = [*self._deviations[-15:], scale.deviation()]
        if not scale.is_image or scale.least() < 0:
            return None
        if 128 <= scale.most() <= 256:
            fix = "Unless the model scales them itself, divide them by 255"
        elif 0 < scale.most() <= 1.001 / 255:
            fix = "They seem to have been divided by 255 twice"
        else:
            return None
        return Verdict(
            "inputs",
            f"the model is given float images from {scale.least():.3g} to {scale.most():.3g}. Most "
            f"models learn slowly or not at all unless these are of about the size 1. {fix}",
        )

    def _of_validation(self, scale: Scale) -> Verdict | None:
        mean, deviation = scale.mean(), scale.deviation()
        least, most = min(self._deviations), max(self._deviations)
        is_shifted = min(abs(mean - each) for each in self._means) > max(deviation, most)
        if not (is_shifted or deviation > _OTHER_SCALE * most or deviation < least / _OTHER_SCALE):
            return None
        return Verdict(
            "inputs",
            f"a validation batch has a mean of {mean:.3g} and a deviation of {deviation:.3g}, and "
            f"a training batch {self._means[-1]:.3g} and {self._deviations[-1]:.3g}. The "
            "validation metrics then say little about the model. Normalise both in the same way",
        )
