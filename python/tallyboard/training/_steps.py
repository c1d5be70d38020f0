"""The way of a training step: from the clock, through the probes, to the checks and the output."""

from collections.abc import Mapping
from typing import Any

from tallyboard._errors import OnceWarner
from tallyboard._snapshot.finding import Finding
from tallyboard._snapshot.snapshot import Snapshot, Snapshots
from tallyboard.training import _options
from tallyboard.training._checks.blame import Recording
from tallyboard.training._checks.suite import Checks
from tallyboard.training._inspections import Inspections
from tallyboard.training._loop.clock import Clock, Due
from tallyboard.training._loop.metrics import MetricFilter, flattened
from tallyboard.training._loop.rates import Origin
from tallyboard.training._loop.speed import Speedometer
from tallyboard.training._output.findings import Findings
from tallyboard.training._output.runs import TrainingRun
from tallyboard.training._probes import resources
from tallyboard.training._probes.base import Probes
from tallyboard.training._probes.metrics import MetricReader, converted
from tallyboard.training._probes.unobserved import unobserved
from tallyboard.training._topics import FINGERPRINTS, LOCAL, NOTHING, Topics
from tallyboard.training._validation import Validation


class Steps:
    """Takes the announcements and reports of training batches."""

    def __init__(
        self,
        clock: Clock,
        probes: Probes,
        checks: Checks,
        inspections: Inspections,
        findings: Findings,
        run: TrainingRun,
        validation: Validation,
        scaler: Any,
        warner: OnceWarner,
    ) -> None:
        self._clock, self._probes, self._checks = clock, probes, checks
        self._run, self._validation, self._warner = run, validation, warner
        self._inspections, self._findings = inspections, findings
        self._reader = MetricReader(checks, scaler)
        self._filter = MetricFilter("metrics" in clock.all_topics)
        self._speedometer = Speedometer()
        # The last report's `Origin`, as a plain tuple, which is quicker to make.
        self._origin: tuple[Any, ...] = Origin(0, None, None, None)

    def announce(self, step: int) -> None:
        """Takes the announcement of a batch."""
        clock, pending = self._clock, self._run.pending
        if clock.goes_back(step):
            self._roll_back()
        if self._probes.follows_every_batch:
            self._probes.start_batch(step, clock)
        if step < clock.idle_until and not pending.records:
            clock.announce(step)
            pending.step = step
            return
        _options.step(step)
        if clock.evaluation is not None:
            self._validation.claim_stored_values()
            self._validation.end()
            self._speedometer.restart()
        if clock.known_step is None:
            pending.move_to(step)
        pending.write()
        if clock.announced != step:
            unobserved(self._probes.forget_forward)
        clock.announce(step)
        self.prepare()

    def report(self, step: int, metrics: Mapping[str, Any], batch_size: int | None) -> None:
        """Takes the report of a batch. Most have nothing to log, and end after a few checks."""
        clock, probes, checks, pending = self._clock, self._probes, self._checks, self._run.pending
        if clock.step is not None and step < clock.step:
            self._roll_back()
        rates = probes.take_rates()
        _, last_rates, earlier_step, earlier_rates = self._origin
        if probes.follows_every_batch:
            probes.end_batch(step, rates)
        if is_new_step := clock.report(step):
            self._origin = step, rates, clock.previous_step, last_rates
        else:
            self._origin = step, rates or last_rates, earlier_step, earlier_rates
        # Before the time is taken, since this waits for JAX on a CPU.
        self._reader.read(metrics, self._origin)
        if is_new_step:
            self._speedometer.count_step(metrics, batch_size)
        else:
            self._speedometer.count_repeat(metrics, batch_size, clock.repeat_was_batch)
        if self._inspections.is_on:
            self._inspections.report(step)
        if (
            clock.coming < clock.idle_until
            and not (pending.records or checks.spikes.outliers or checks.stalls)
            and self._filter.has_nothing_new(metrics)
        ):
            pending.step = clock.coming
            if self._inspections.is_on:
                self._inspections.arm(is_logged=False)
                self.tell(self._inspections.take_findings())
        else:
            self._log(step, metrics, batch_size, is_new_step)

    def prepare(self) -> None:
        """Arms the probes for the coming batch."""
        clock = self._clock
        unobserved(self._probes.arm, clock)
        self._inspections.arm(is_logged=bool(expected := clock.expected()))
        if expected or self._probes.is_overdue:
            clock.end_idling()
        else:
            clock.begin_idling()
        self._run.pending.step = clock.coming

    def pause_training(self) -> None:
        """Counts the work that a device still has to do for training, before other work begins."""
        if self._clock.evaluation is None:
            if self._clock.announced is not None:
                self._speedometer.add_time()  # An evaluation interrupts an accumulated step.
            self._speedometer.add_wait(self._wait_for_devices)
            self.check_late_metrics()
        self._clock.end_idling()

    def resume_training(self) -> None:
        """Ends the other work: its time is not counted, and its NaNs are reported."""
        self._speedometer.restart()
        self.tell(self._inspections.take_findings() + self._checks.divergence.take_findings())

    def tell(self, findings: list[Finding]) -> None:
        """Lists, stores and raises findings. Since it may raise, write the step first."""
        if findings:
            self._checks.expect_consequences(findings)
        has_trained = self._clock.reports or self._clock.announced is not None
        self._findings.report(findings, self._run if has_trained else self._validation.run)

    def check_late_metrics(self) -> None:
        """Checks the metrics that are still on a device."""
        self._reader.settle()
        if self._checks.spikes.outliers or self._checks.stalls:
            self._clock.end_idling()
            self._check_and_write(Snapshots(), Origin(*self._origin).step, NOTHING)
            self._report_findings()

    def finish(self) -> None:
        """Writes and checks a step that was still waiting for rows."""
        self._run.finish_step()
        self.tell(self._checks.joined([], self._run.take_layer_findings()))

    def _log(
        self, step: int, metrics: Mapping[str, Any], batch_size: int | None, is_new_step: bool
    ) -> None:
        clock, probes, run = self._clock, self._probes, self._run
        run.pending.move_to(_options.step(step))
        due = clock.take_due(step)
        try:
            snapshots = unobserved(self._measure, step, due, metrics, batch_size)
            if not is_new_step and clock.is_guessing and probes.saw_forward is not None:
                self._speedometer.repeats_are_batches = probes.saw_forward
            self._check_and_write(snapshots, step, due.topics)
            if not (probes.is_overdue or self._checks.divergence.has_findings):
                run.finish_step()
            self._validation.end()
            if due.finishes_file:
                run.files.hand_over()
        finally:
            self.prepare()
            if due.topics or due.finishes_file:
                self._speedometer.restart()
        self._report_findings(may_wait=bool(due.topics))
        unobserved(probes.explain_gaps, batch_size is None)

    def _measure(
        self, step: int, due: Due, metrics: Mapping[str, Any], batch_size: int | None
    ) -> Snapshots:
        """All work on a device is queued before any result is asked for, to wait only once."""
        snapshots, topics, speedometer = Snapshots(), due.topics, self._speedometer
        snapshot = snapshots[step]
        if topics:
            self._wait_for_devices()
        speedometer.add_time()
        self._probes.submit(due, step)
        speedometer.restart()
        self._add_metrics(snapshot, metrics, topics)
        speedometer.add_time()  # Reading a metric waits for the step that computes it.
        self._probes.fill(snapshots, due, step)
        batch_size = snapshot.batch_size if batch_size is None else batch_size
        snapshot.batch_size = batch_size if "batch_size" in topics else None
        if "speed" in topics:
            snapshot.speed = speedometer.take(batch_size)
        if "memory" in topics:
            snapshot.memory = resources.memory(self._devices())
        if "scaler" in topics and (scale := self._checks.scale) is not None:
            snapshot.scaler = {"loss_scale": scale.scale, "skipped_steps": float(scale.skipped)}
        return snapshots

    def _add_metrics(self, snapshot: Snapshot, metrics: Mapping[str, Any], due: Topics) -> None:
        flat = flattened(metrics)
        logged = self._filter.take(flat, "metrics" in due)
        read = {name: value for name, value in flat.items() if due or name in logged}
        if due or read:
            read |= {name: value for name, value in self._reader.settle().items() if name in read}
        snapshot.metrics = converted(read, self._warner)
        snapshot.unlogged_metrics = snapshot.metrics.keys() - logged

    def _check_and_write(self, snapshots: Snapshots, step: int, due: Topics) -> None:
        clock, divergence = self._clock, self._checks.divergence
        has_spiked = self._checks.add_outliers(snapshots, clock.all_topics, clock.reports)
        if has_spiked and self._run.files.writes:
            # The other ranks may have seen no spike, so no collective may follow from it.
            topics = clock.all_topics & LOCAL if self._probes.is_sharded else clock.all_topics
            clock.add_after(step, topics - FINGERPRINTS)
        for snapshot in snapshots.in_order():
            divergence.examine_training(snapshot, clock.previous_step)
        self._run.write(snapshots, step, due, divergence.has_spread)

    def _report_findings(self, may_wait: bool = False) -> None:
        """Comes after the step has been written, since it may raise."""
        replay = self._replay if self._probes.has_recorder else None
        mistakes = self._inspections.take_findings(may_wait)
        has_diverged = self._checks.divergence.has_findings
        findings = unobserved(self._checks.take_findings, replay, self._probes.gradients)
        if has_diverged:  # The overview has waited for the recorder to name the source.
            self._run.finish_step()
        self.tell(mistakes + self._checks.joined(findings, self._run.take_layer_findings()))

    def _replay(self, step: int) -> Recording:
        recording = Recording(self._probes.recording(step), step)
        self._run.write_recording(recording, step)
        return recording

    def _roll_back(self) -> None:
        """Starts afresh, for training that has gone back to a checkpoint."""
        self.check_late_metrics()
        self.finish()
        for part in (self._probes, self._checks, self._run):
            part.restart()
        self._clock.roll_back()

    def _devices(self) -> list[Any]:
        """The accelerators of the parameters, or else those of the metrics."""
        return [*(self._probes.devices() or self._reader.devices)]

    def _wait_for_devices(self) -> None:
        self._reader.wait()
        resources.wait_for(unobserved(self._devices))
