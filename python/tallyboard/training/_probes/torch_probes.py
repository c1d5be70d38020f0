"""The probes of a torch model and its optimizers, together."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from tallyboard._errors import OnceWarner
from tallyboard._snapshot.rows import GRADIENTS, Key, Row
from tallyboard._snapshot.snapshot import Snapshot, Snapshots
from tallyboard.training._loop.clock import Clock, Due
from tallyboard.training._loop.rates import LaterRates
from tallyboard.training._probes import advice, deepspeed_tensors, hooks, model, sizes
from tallyboard.training._probes.base import ProbeOptions, Probes
from tallyboard.training._probes.fingerprint_probes import FingerprintProbes
from tallyboard.training._probes.forward import ForwardProbes
from tallyboard.training._probes.inspection.inspector import Inspector
from tallyboard.training._probes.layers import LayerHooks, Listener
from tallyboard.training._probes.measuring import STATISTICS, Measurement
from tallyboard.training._probes.metrics import scale_of
from tallyboard.training._probes.optimizers import Optimizers
from tallyboard.training._probes.parameter_probes import ParameterProbes
from tallyboard.training._probes.parameters import Parameters
from tallyboard.training._probes.recorder import Recorder
from tallyboard.training._probes.unobserved import unobserved
from tallyboard.training._topics import Topics


class TorchProbes(Probes):
    """No hook refers to this object, so it ends with its Monitor."""

    _is_attached = False

    def __init__(
        self, root: nn.Module | None, optimizer: Any, options: ProbeOptions, warner: OnceWarner
    ) -> None:
        self._root, self._options, self._warner = root, options, warner
        self._recorder = Recorder(options.recorded_steps) if options.recorded_steps else None
        self._parameters = Parameters(root, options)
        self._clipping: list[hooks.Handle] = []
        self._optimizers = Optimizers(
            deepspeed_tensors.optimizer_of(root) or optimizer,
            self._parameters,
            self._recorder,
            options.notes_rates,
            warner,
        )
        self._of_parameters = ParameterProbes(self._parameters, self._optimizers, warner)
        self._layers: LayerHooks | None = None
        self._forward: ForwardProbes | None = None
        self._fingerprints: FingerprintProbes | None = None
        if root is not None:
            model.check(root)
            self._layers = _layer_hooks(root, options, warner)
            if options.writes:
                self._forward = ForwardProbes(root, self._layers, options, warner)
            if options.fingerprints is not None:
                self._fingerprints = FingerprintProbes(
                    root, self._layers, self._parameters, self._optimizers, options, warner
                )
        self.has_recorder, self.has_layers = self._recorder is not None, root is not None
        self.follows_every_batch = self.has_recorder or self._optimizers.may_change
        self.take_rates = self._optimizers.take_rates

    def __del__(self) -> None:
        # For a Monitor that was never closed. The hooks stay: torch may be iterating over them now.
        if self._is_attached:
            self._pause(True)
            for probe in self._optimizers.probes:
                probe.paused = True
            if self._fingerprints is not None:
                self._fingerprints.abandon()

    def attach(self) -> None:
        """Adds the hooks that stay until `close`."""
        self._is_attached = True
        self._optimizers.follow()
        if deepspeed_tensors.is_engine(self._root):  # It clips for an optimizer with no wrapper.
            around = partial(_show_and_clip, weakref.ref(self))
            self._clipping.append(hooks.Patch(self._root, "clip_fp32_gradients", around))
        if self._layers is not None:
            self._layers.attach()
            if self._recorder is not None:
                self._layers.add(Listener(self._recorder.see_output))

    def inspector(self) -> Inspector | None:
        """What gathers facts for the checks for mistakes."""
        if self._root is None:
            return None
        return Inspector(self._root, self._optimizers.unwrapped, self._options.inside_compiled)

    def arm(self, clock: Clock) -> None:
        """Prepares for the coming batch: adds the hooks for what will be due, and no others."""
        expected = clock.expected()
        if self._optimizers.may_change:
            self._optimizers.follow()
        if self._forward is not None:
            self._forward.arm(expected)
        self._of_parameters.arm(expected, clock.known_step)
        if self._fingerprints is not None:
            self._fingerprints.arm(expected)
        self._follow_model()
        if not expected and self._recorder is None:
            self._parameters.release()

    def restart(self) -> None:
        """Starts afresh, for training that has gone back to a checkpoint."""
        if self._fingerprints is not None:
            self._fingerprints.restart()

    def start_batch(self, step: int, clock: Clock) -> None:
        """Takes an announcement, before the clock does."""
        if self._optimizers.may_change:
            self._optimizers.follow()
        if self._recorder is None:
            return
        if clock.announced is None:
            unobserved(self._recorder.give_to_last_step)
        elif clock.announced != step:  # That batch was abandoned.
            self._recorder.forget()
        unobserved(self._follow_model)

    def end_batch(self, step: int, rates: LaterRates) -> None:
        """Takes a report."""
        if self._recorder is not None:
            unobserved(self._record, self._recorder, step, rates)
        # The report still needs the probe of an optimizer that was replaced after its step.
        if self._optimizers.may_change and not self._optimizers.have_updates:
            self._optimizers.follow()

    def forget_forward(self) -> None:
        """Drops what was seen of a forward pass that no training report belongs to."""
        if self._forward is not None:
            self._forward.forget()
        if self._fingerprints is not None:
            self._fingerprints.forget_forward()
        if self._recorder is not None:
            self._recorder.forget()

    def begin_validation_batch(self, activations: bool) -> None:
        """Keeps the batch out of the training run, and watches its layers if `activations`."""
        self._pause(True)
        if self._forward is not None:
            self._forward.begin_validation_batch(activations)

    def end_validation_batch(self, snapshot: Snapshot) -> None:
        """Adds the activations of the validation batch, if they were asked for."""
        self._pause(False)
        if self._forward is not None:
            self._forward.end_validation_batch(snapshot)

    def expect_scaled_gradients(self, scaler: Any) -> None:
        """Lets fingerprints divide by this scaler's factor."""
        if (fingerprints := self._options.fingerprints) is not None:
            fingerprints.scaler = scaler

    def before_clipping(self, scaler: Any) -> None:
        """Measures the gradients for the recorder, and if their norms are about to be due."""
        # DeepSpeed's wrapper clips within its step, and its probe measures the gradients there.
        if hooks.is_recording() or self._optimizers.are_deepspeeds:
            return
        scale = None if scaler is None else scale_of(scaler)
        for probe in self._optimizers.probes if self._recorder is not None else ():
            probe.before_clipping(scale)
        self._of_parameters.before_clipping(scale)

    def devices(self) -> Sequence[Any]:
        """The accelerators that held the parameters when they were last looked up."""
        if self._root is None:
            held = (p for probe in self._optimizers.probes for p in probe.own_parameters())
            return list(dict.fromkeys(p.device for p in held if not p.is_cpu))
        if self._parameters.devices is None:
            self._parameters.current()
        return self._parameters.devices or ()

    def submit(self, due: Due, step: int) -> None:
        """Starts on what `fill` will add, so that a device is waited for only once."""
        self._of_parameters.submit(self._due_of_parameters(due), step)
        if self._fingerprints is not None:
            self._fingerprints.submit(due, step)

    def fill(self, snapshots: Snapshots, due: Due, step: int) -> None:
        """Adds what was measured to the snapshot of the step that it was measured at."""
        self.is_overdue = bool(self._optimizers.overdue)
        if self._forward is not None:
            self._forward.fill(snapshots[step], due.topics)
            self.saw_forward = self._forward.saw_forward
            self.is_overdue |= bool(self._forward.overdue)
        self._of_parameters.fill(snapshots, self._due_of_parameters(due), step)
        if self._fingerprints is not None:
            snapshots[step].fingerprints = self._fingerprints.take(step)
            self.is_overdue |= self._fingerprints.is_overdue
        self.is_sharded = self._parameters.are_sharded

    def recording(self, step: int) -> list[Snapshot]:
        """The flight recorder's steps up to `step`, and any later ones. Waits for the devices."""
        return [] if self._recorder is None else self._recorder.recording(step)

    def gradients(self, step: int) -> Snapshot:
        """The statistics of this rank's gradients as they are now. Starts no collective."""
        parameters = reversed(self._parameters.local().items())
        measurement = Measurement(self._options.backend)
        measurement.add({Key(GRADIENTS, name): p.grad for name, p in parameters}, STATISTICS)
        outcomes = measurement.take().items()
        return Snapshot(step, {key: row for key, row in outcomes if isinstance(row, Row)})

    def explain_gaps(self, lacks_batch_size: bool) -> None:
        """Warns of what training did where the hooks could not see it."""
        if self._root is None or self._layers is None:
            return
        names = model.names(self._root, self._options.inside_compiled)
        self._options.selection.warn_of_unmatched(names, self._warner)
        for name, message in [*self._layers.unseen_parts().items()][:1]:
            self._warner.warn(name, message, message)
        gaps = {"gradients": advice.UNSEEN_OPTIMIZER} if self._of_parameters.missed_update else {}
        gaps |= {} if self._forward is None else self._forward.gaps
        if not lacks_batch_size:
            gaps.pop("batch_size", None)
        # Without a sign of training, there was nothing to see.
        if gaps and (self._of_parameters.saw_update or self._has_gradients()):
            for topic, message in gaps.items():
                self._warner.warn(topic, "unseen", message)

    def close(self) -> None:
        """Removes every hook."""
        was_attached, self._is_attached = self._is_attached, False
        probes = self._optimizers.probes if was_attached else []
        try:
            if any(probe.has_sample and self._optimizers.stepped_unseen(probe) for probe in probes):
                self._warner.warn("gradients", "unseen", advice.UNSEEN_OPTIMIZER)
        finally:
            hooks.remove_all(self._clipping)
            for each in (self._optimizers, self._fingerprints, self._forward, self._layers):
                if each is not None:
                    each.close()

    def _due_of_parameters(self, due: Due) -> Topics:
        """Only what is scheduled is due on all ranks, so nothing else may start a collective."""
        return due.scheduled if self.is_sharded else due.topics

    def _record(self, recorder: Recorder, step: int, rates: LaterRates) -> None:
        if not self._optimizers.probes:
            parameters = self._parameters
            recorder.add_gradients(sizes.of_gradients(parameters.selected(parameters.local())))
        recorder.end_batch(step, rates() if rates else {})
        self._follow_model()

    def _follow_model(self) -> None:
        """The model's own call does this too, but some loops call only its parts."""
        if self._layers is not None:
            self._layers.follow_model()

    def _pause(self, paused: bool) -> None:
        if self._forward is not None:
            self._forward.pause(paused)
        if self._fingerprints is not None:
            self._fingerprints.pause(paused)
        if self._recorder is not None:
            self._recorder.paused = paused

    def _has_gradients(self) -> bool:
        return any(p.grad is not None for p in self._parameters.current().values())


def _show_and_clip(probes: "weakref.ref[TorchProbes]", clip: Callable[[], None]) -> None:
    if (alive := probes()) is not None:
        unobserved(alive.before_clipping, None)
    clip()


def _layer_hooks(root: nn.Module, options: ProbeOptions, warner: OnceWarner) -> LayerHooks:
    if not options.inside_compiled:
        return LayerHooks(root, options.selection, warner)
    from tallyboard.training._probes import taps  # Importing it registers an operator.

    gradients = options.activation_gradients
    gradients |= bool(options.fingerprints and options.fingerprints.output_gradients)
    if gradients and not taps.CAN_TAP_GRADIENTS:
        warner.warn("activation_gradients", "unseen", advice.TORCH_TOO_OLD)
    return taps.Taps(root, options.selection, warner, gradients)
