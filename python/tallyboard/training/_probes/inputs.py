"""What a model is given: how many samples, and a few of its images."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from tallyboard._errors import attempt
from tallyboard._input import arrays
from tallyboard.training._probes import hooks, model, nested

_SAMPLE_IMAGES = 8


class Inputs(NamedTuple):
    """What the model was given in training."""

    was_called: bool = False
    samples: int | None = None
    images: NDArray[np.float32] | None = None
    # Whether the first input was a list of single samples, which has no batch dimension.
    has_list_of_samples: bool = False


class InputProbe:
    """While armed, counts the samples that the model is given, and copies a few if asked to."""

    def __init__(self, root: nn.Module, stays: bool) -> None:
        """With `stays`, the hook is kept while disarmed, so that no compiled graph sees it go."""
        self._root, self._stays = root, stays
        self._handles: list[hooks.Handle] = []
        self._seen = Inputs()
        self._is_armed = self._copies_images = self.paused = False

    def arm(self, armed: bool, images: bool) -> None:
        """Adds or removes the hook."""
        self._is_armed, self._copies_images = armed, images
        if not (armed or self._stays):
            hooks.remove_all(self._handles)
        elif not self._handles and model.can_hook(self._root):
            self._handles.append(hooks.before_forward(self._root, self._on_input))

    def close(self) -> None:
        """Removes the hook."""
        hooks.remove_all(self._handles)

    def take(self) -> Inputs:
        """What was seen since the last call."""
        seen, self._seen = self._seen, Inputs()
        return seen

    def _on_input(self, arguments: object) -> None:
        if self.paused or not (self._is_armed and hooks.makes_gradients()) or hooks.is_recomputed():
            return
        _, samples, images, is_list = self._seen
        if (count := nested.samples_in(arguments)) is not None:
            samples = (samples or 0) + count
            if self._copies_images and images is None:
                images = _side_by_side(nested.first_tensor(arguments))
        elif (first := nested.first_tensor(arguments)) is not None and first.ndim:
            is_list = True
        self._seen = Inputs(True, samples, images, is_list)


def _side_by_side(batch: Tensor | None) -> NDArray[np.float32] | None:
    """The first images as one, stretched to [0, 1] to undo their normalisation."""
    if batch is None or batch.ndim != 4 or batch.size(1) not in (1, 3) or not batch.numel():
        return None
    images = attempt("inputs", lambda: arrays.to_numpy(batch.detach()[:_SAMPLE_IMAGES]))
    if isinstance(images, Exception):
        return None
    joined = np.concatenate(images.astype(np.float32), axis=2)
    row: NDArray[np.float32] = np.nan_to_num(joined, posinf=0, neginf=0)
    row -= row.min()
    row /= row.max() or 1
    return row
