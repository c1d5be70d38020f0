"""What narrower number formats would lose of a step's tensors."""

from operator import itemgetter

from tallyboard._snapshot.rows import FORMAT_LOSSES, GRADIENTS, WEIGHTS, Key, rms
from tallyboard._snapshot.snapshot import Snapshot

# A bias's gradient below this share of its layer's weight gradient is only rounding noise.
_NOISE = 1e-4


def format_losses(snapshot: Snapshot) -> dict[str, list[tuple[float, Key]]]:
    """For each of `FORMAT_LOSSES`, the share of each tensor that would be lost, largest first."""
    noise = _rounding_noise(snapshot)
    shares = {
        key: row.precision.losses
        for key, row in snapshot.in_model_order()
        if row.precision is not None and row.precision.losses and key not in noise
    }
    return {
        name: sorted(
            [(each[i], key) for key, each in shares.items()], key=itemgetter(0), reverse=True
        )
        for i, name in enumerate(FORMAT_LOSSES if shares else ())
    }


def _rounding_noise(snapshot: Snapshot) -> set[Key]:
    """The gradients that are zero but for rounding, as that of a bias before a batch norm."""
    gradients = [(k, r, rms(stats)) for k, r, stats in snapshot.statistics() if k.kind == GRADIENTS]
    matrices = {key.layer: size for key, row, size in gradients if row.is_matrix}
    # A layer whose matrix is frozen is held against the whole model.
    largest = max((size for _, _, size in gradients), default=0)
    frozen = {key.layer for key, row in snapshot.of_kind(WEIGHTS) if row.is_matrix}
    matrices = dict.fromkeys(frozen, largest) | matrices
    return {
        key
        for key, row, size in gradients
        if not row.is_matrix and size < _NOISE * matrices.get(key.layer, 0)
    }
