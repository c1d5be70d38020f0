"""What a Monitor asks of the probes of its model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tallyboard import _native
from tallyboard._histogram.reducer import Reducer
from tallyboard._snapshot.snapshot import Snapshot, Snapshots
from tallyboard.training._loop.clock import Clock, Due
from tallyboard.training._loop.rates import LaterRates
from tallyboard.training._probes.selection import Selection
from tallyboard.training._probes.shared_reads import SharedReads


@dataclass
class FingerprintOptions:
    """How fingerprints are taken."""

    # Whether the gradients of layers' outputs have them. None means at the first step only.
    output_gradients: bool | None
    scaler: Any
    shared: SharedReads = field(default_factory=SharedReads)


class ProbeOptions(NamedTuple):
    """The options that say how a model's tensors are read."""

    backend: type[Reducer]
    rule: _native.Bins
    selection: Selection
    calls_per_layer: int
    # False on a rank that only helps to reduce sharded tensors.
    writes: bool
    # Whether each tensor that gets a histogram also gets the measures of the overview.
    for_overview: bool
    inside_compiled: bool
    activation_gradients: bool
    # Whether the learning rates of every step are noted.
    notes_rates: bool
    recorded_steps: int
    fingerprints: FingerprintOptions | None = None

    @property
    def shared_reads(self) -> SharedReads | None:
        """Where a measurement leaves the fingerprints that it takes on the way."""
        return self.fingerprints.shared if self.fingerprints else None


class Probes:
    """The probes of no model. The subclasses probe a torch model and a pytree."""

    # Whether something that was due has yet to be seen, such as a step of the optimizer.
    is_overdue = False
    # Whether the last report came with a forward pass; None if that could not be seen.
    saw_forward: bool | None = None
    # Whether the ranks read the parameters together, and so must agree on the steps.
    is_sharded = False
    has_recorder = False
    # Whether the flight recorder could be used.
    has_layers = False
    # Whether `start_batch` and `end_batch` have anything to do. They would run at every step.
    follows_every_batch = False

    def __init__(self) -> None:
        # Gives the learning rates that were used since the last call.
        self.take_rates: Callable[[], LaterRates] = lambda: None

    def attach(self) -> None:
        """Adds the hooks that stay until `close`."""

    def inspector(self) -> Any:
        """What gathers facts for the checks for mistakes, if the model is torch's."""
        return None

    def arm(self, clock: Clock) -> None:
        """Prepares for the coming batch: adds the hooks for what will be due, and no others."""

    def restart(self) -> None:
        """Starts afresh, for training that has gone back to a checkpoint."""

    def start_batch(self, step: int, clock: Clock) -> None:
        """Takes an announcement, before the clock does."""

    def end_batch(self, step: int, rates: LaterRates) -> None:
        """Takes a report."""

    def forget_forward(self) -> None:
        """Drops what was seen of a forward pass that no training report belongs to."""

    def begin_validation_batch(self, activations: bool) -> None:
        """Keeps the batch out of the training run, and watches its layers if `activations`."""

    def end_validation_batch(self, snapshot: Snapshot) -> None:
        """Adds the activations of the validation batch, if they were asked for."""

    def expect_scaled_gradients(self, scaler: Any) -> None:
        """Takes a GradScaler that the Monitor was not given, for the sake of fingerprints."""

    def before_clipping(self, scaler: Any) -> None:
        """Measures the gradients, if their norms are about to be due."""

    def devices(self) -> Sequence[Any]:
        """The accelerators that hold the parameters."""
        return ()

    def submit(self, due: Due, step: int) -> None:
        """Starts on what `fill` will add, so that a device is waited for only once."""

    def fill(self, snapshots: Snapshots, due: Due, step: int) -> None:
        """Adds what was measured to the snapshot of the step that it was measured at."""

    def recording(self, step: int) -> list[Snapshot]:
        """The flight recorder's steps up to `step`, and any later ones. Waits for the devices."""
        return []

    def gradients(self, step: int) -> Snapshot:
        """The statistics of this rank's gradients as they are now. Starts no collective."""
        return Snapshot(step)

    def explain_gaps(self, lacks_batch_size: bool) -> None:
        """Warns of what was due in this report and could not be seen."""

    def close(self) -> None:
        """Removes every hook."""
