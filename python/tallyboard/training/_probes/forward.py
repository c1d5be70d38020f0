"""The probes of a model's forward pass: its inputs, and the outputs of its layers."""

from torch import nn

from tallyboard._errors import OnceWarner
from tallyboard._snapshot.snapshot import Snapshot
from tallyboard.training._probes import advice
from tallyboard.training._probes.activations import ActivationProbe
from tallyboard.training._probes.base import ProbeOptions
from tallyboard.training._probes.inputs import InputProbe
from tallyboard.training._probes.layers import LayerHooks
from tallyboard.training._probes.measuring import usable
from tallyboard.training._topics import NOTHING, Topics

_OF_INPUTS = frozenset({"batch_size", "speed", "images"})
# These are logged a batch later if a step came due before its hooks were there.
_CAN_WAIT = frozenset({"activations", "images"})


class ForwardProbes:
    """They have hooks only while a step is expected to be due, or an evaluation begins."""

    def __init__(
        self, root: nn.Module, layers: LayerHooks, options: ProbeOptions, warner: OnceWarner
    ) -> None:
        self._warner = warner
        self._inputs = InputProbe(root, stays=options.inside_compiled)
        self._training = ActivationProbe(root, layers, options, is_evaluating=False)
        self._validation = ActivationProbe(root, layers, options, is_evaluating=True)
        self.overdue = self._armed_for = NOTHING
        # Whether the last report came with a forward pass; None if that could not be seen.
        self.saw_forward: bool | None = None
        # The topics that the last report lacked, each with the message that says why.
        self.gaps: dict[str, str] = {}

    def arm(self, expected: Topics) -> None:
        """Adds the hooks for what is expected or overdue, and removes the others."""
        wanted = self._armed_for = expected | self.overdue
        self._inputs.arm(bool(wanted & _OF_INPUTS), "images" in wanted)
        self._training.arm("activations" in wanted)

    def pause(self, paused: bool) -> None:
        """Makes the training probes ignore the passes that follow, or heed them again."""
        self._inputs.paused = self._training.paused = paused

    def forget(self) -> None:
        """Drops what has been seen since the last report."""
        self._inputs.take()
        self._training.take()

    def fill(self, snapshot: Snapshot, due: Topics) -> None:
        """Adds the activations, the images and the number of samples."""
        wanted = due | self.overdue
        self.overdue = (wanted & _CAN_WAIT) - self._armed_for
        wanted &= self._armed_for
        inputs, activations = self._inputs.take(), self._training.take()
        self.saw_forward = inputs.was_called if self._armed_for & _OF_INPUTS else None
        self.gaps, snapshot.batch_size = {}, inputs.samples
        if "activations" in wanted:
            snapshot.add_rows(usable(activations, self._warner))
            if not activations and self._training.has_hooks:
                self.gaps["activations"] = advice.UNSEEN_LAYERS
        if "batch_size" in wanted and inputs.has_list_of_samples:
            self.gaps["batch_size"] = advice.LIST_OF_SAMPLES
        if "images" in wanted and inputs.images is not None:
            snapshot.images = inputs.images
        elif "images" in wanted:
            message = "the model was not seen to take a first tensor of shape (N, 1 or 3, H, W)"
            self._warner.warn("inputs", "skipped", f"no images are logged: {message}")

    def begin_validation_batch(self, activations: bool) -> None:
        """Arms the validation probe if `activations`."""
        self._validation.arm(activations)

    def end_validation_batch(self, snapshot: Snapshot) -> None:
        """Adds the activations of the validation batch, if they were asked for."""
        was_watched = self._validation.has_hooks
        self._validation.arm(False)
        if activations := self._validation.take():
            snapshot.add_rows(usable(activations, self._warner))
        elif was_watched:
            self._warner.warn("validation/activations", "unseen", advice.UNSEEN_VALIDATION)

    def close(self) -> None:
        """Removes the hooks."""
        self._inputs.close()
        self._training.arm(False)
        self._validation.arm(False)
