"""The Monitor: checks its arguments, puts its parts together, and passes each call on to them."""

from __future__ import annotations

import atexit
import operator
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, closing
from typing import Any, Literal, Self

from tallyboard._errors import OnceWarner
from tallyboard._histogram import device
from tallyboard._input import ranks
from tallyboard._input.dynamo import untraced
from tallyboard._snapshot.finding import Finding
from tallyboard._snapshot.snapshot import Snapshot
from tallyboard.training import _options
from tallyboard.training._checks.divergence import Divergence
from tallyboard.training._checks.names import MISTAKES, SPIKES, STALLED_SCALER
from tallyboard.training._checks.scaler import LossScale
from tallyboard.training._checks.spikes import Spikes
from tallyboard.training._checks.suite import Checks
from tallyboard.training._inspections import Inspections
from tallyboard.training._loop.clock import Clock
from tallyboard.training._loop.intervals import Interval
from tallyboard.training._loop.metrics import Metrics
from tallyboard.training._output import files
from tallyboard.training._output import hparams as sweeps
from tallyboard.training._output.findings import Findings
from tallyboard.training._output.runs import TrainingRun, ValidationRun
from tallyboard.training._probes.base import FingerprintOptions, ProbeOptions
from tallyboard.training._probes.choice import probes_for
from tallyboard.training._probes.metrics import converted
from tallyboard.training._probes.selection import Selection
from tallyboard.training._probes.unobserved import unobserved
from tallyboard.training._records import Writer
from tallyboard.training._steps import Steps
from tallyboard.training._storage import storage_of
from tallyboard.training._topics import DISTRIBUTIONS, FINGERPRINTS, IMAGES, NOTHING, SUMMARIES
from tallyboard.training._validation import Validation, write_last_evaluation
from tallyboard.writer import SummaryWriter


@untraced
class Monitor:
    """Logs a training loop to the runs `train` and `validation` below `log_dir`.

    Intervals are in steps, and None means never. The first step is always due.

    Args:
        log_dir: A directory or URL, as for `SummaryWriter`.
        model: A torch module, wrapped or not; or a pytree of arrays, or a function that returns
            the current one.
        optimizer: The module's optimizer, a list of them, or a function that returns the current
            ones. Gradients are read at its step.
        summary_interval: For "metrics", "learning_rates", "batch_size", "speed", "memory",
            "weight_statistics", "gradient_norms", "update_ratios" and "scaler".
        distribution_interval: For histograms of "weights", "gradients" and "activations", and for
            the "overview" of the worst layers.
        image_interval: For samples of the images that the model is given.
        fingerprint_interval: For fingerprints of the inputs, outputs, gradients and weights, from
            which `tallyboard diff` finds where two runs first differ.
        skip: Those of the quoted names above that are not to be logged, and the names of
            checks that are to be silent, such as "spikes".
        include: Glob patterns of the layers and parameters to log; by default, all of them. A
            container that a pattern matches is logged itself, and so is what it contains.
        exclude: Glob patterns of the layers, containers and parameters to leave out.
        calls_per_layer: How many calls to log of a layer that one forward pass calls repeatedly.
        hparams: The run's hyperparameters, for TensorBoard's table of a sweep.
        inside_compiled: Whether to log the layers inside compiled code too. The Monitor must then
            be made before the model's first call.
        activation_gradients: Whether activations come with their gradients. By default they do
            with `inside_compiled`, and in the fingerprints of the first step.
        flight_recorder: For how many steps to keep a few numbers about every layer. A spike or a
            NaN writes them out, and its warning names the first layer that went wrong.
        scaler: The `GradScaler`, to log its scale and warn if it keeps skipping steps.
        bins: A number of equal bins over each tensor's range, "tensorflow", or edges.
        on_device: As for `tallyboard.histogram`.
        on_divergence: For a NaN or infinity, "warn" once or "raise" FloatingPointError.
        on_file_finished: Called with the path of each event file once it is complete: every
            `file_interval`, and at the end of each evaluation, epoch and run. Not with a URL.
        file_interval: See `on_file_finished`.
        all_ranks: Whether each rank writes, to `rank<N>/` below `log_dir`, or only rank zero.
        extra_writers: Given "train" or "validation", returns further writers for that run.
        **writer_options: For each `SummaryWriter`, such as `purge_step` or `flush_secs`.
    """

    # A callback's subclass may send evaluations to another run.
    _evaluation_run = "validation"
    # Some advice does not apply to a Monitor that counts steps by itself.
    _new_warner: Callable[..., OnceWarner] = OnceWarner

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        model: Any = None,
        optimizer: Any = None,
        *,
        summary_interval: int | None = 100,
        distribution_interval: int | None = None,
        image_interval: int | None = None,
        skip: Collection[str] = (),
        bins: Any = 128,
        on_device: bool = False,
        on_divergence: Literal["warn", "raise"] = "warn",
        on_file_finished: Callable[[str], object] | None = None,
        file_interval: int | None = None,
        all_ranks: bool = False,
        extra_writers: Callable[[str], Iterable[Writer]] | None = None,
        include: Iterable[str] | None = None,
        exclude: Iterable[str] = (),
        calls_per_layer: int = 1,
        hparams: Any = None,
        inside_compiled: bool = False,
        activation_gradients: bool | None = None,
        flight_recorder: int | None = None,
        scaler: Any = None,
        fingerprint_interval: int | None = None,
        **writer_options: Any,
    ) -> None:
        _options.check_names(writer_options, Monitor)
        _options.check_writer_options(writer_options)
        skipped = self._skipped = _options.skipped(skip)
        distributions = DISTRIBUTIONS - skipped
        # The overview must not cost a copy of the weights in a run that has no room for one.
        if "overview" in distributions and summary_interval and "update_ratios" not in skipped:
            distributions |= {"overview_ratios"}
        clock = self._clock = Clock(
            Interval("summary_interval", summary_interval, SUMMARIES - skipped),
            [
                Interval("distribution_interval", distribution_interval, distributions),
                Interval("image_interval", image_interval, IMAGES),
                Interval("fingerprint_interval", fingerprint_interval, FINGERPRINTS),
            ],
            Interval("file_interval", file_interval, NOTHING),
        )
        topics, finds_spikes = clock.all_topics, SPIKES not in skipped
        raises, scaler = _options.raises(on_divergence, skipped), _options.scaler(scaler)
        hparams = None if hparams is None else sweeps.checked(hparams)
        recorded_steps = _options.recorded_steps(flight_recorder)
        if activation_gradients is None and inside_compiled:
            activation_gradients = True
        fingerprints = None
        if fingerprint_interval is not None:
            fingerprints = FingerprintOptions(activation_gradients, scaler)
        watches_layers = bool("activations" in topics or recorded_steps or fingerprints)
        writes = all_ranks or ranks.rank() == 0
        root = files.root(log_dir, on_file_finished is not None)
        root += f"/rank{ranks.rank()}" if all_ranks else ""

        warner = self._warner = self._new_warner()
        probe_options = ProbeOptions(
            backend=device.backend(on_device),
            rule=_options.rule(bins),
            selection=Selection(include, exclude),
            calls_per_layer=_options.count("calls_per_layer", calls_per_layer, 1),
            writes=writes,
            for_overview="overview" in topics,
            inside_compiled=inside_compiled and watches_layers,
            activation_gradients=bool(activation_gradients) and "activations" in topics,
            notes_rates=bool(recorded_steps) or (finds_spikes and "learning_rates" in topics),
            recorded_steps=recorded_steps,
            fingerprints=fingerprints,
        )
        probes = self._probes = probes_for(model, optimizer, probe_options, warner)

        divergence = self._divergence = Divergence(raises, probes.has_layers, probes.has_recorder)
        scale = scaler and LossScale(float(scaler.get_scale()), scaler.get_backoff_factor())
        checks = Checks(divergence, Spikes(finds_spikes, divergence), scale)

        self._held_root = files.held_open(root, writer_options) if writes else None

        def writers_of(run: str) -> tuple[files.RunFiles, Iterable[Writer]]:
            directory = f"{root}/{run}" if writes else None
            own = files.RunFiles(directory, on_file_finished, writer_options)
            return own, extra_writers(run) if extra_writers and writes else ()

        train = TrainingRun(*writers_of("train"), skipped, topics, probes.has_recorder)
        train.checked |= {SPIKES} if scaler is None else {SPIKES, STALLED_SCALER}
        self._train, self._findings = train, Findings(skipped, raises)
        validation = ValidationRun(*writers_of(self._evaluation_run), skipped)
        if hparams is not None and writes:
            unpurged = {**writer_options, "purge_step": None}
            with closing(files.RunFiles(root, on_file_finished, unpurged)) as root_files:
                sweeps.write(root_files.writer(), hparams)

        self._storage = storage_of(train.pending)
        self._validation = Validation(clock, probes, divergence, train, validation, warner)
        inspector = None if skipped >= MISTAKES else probes.inspector()
        inspections = self._inspections = Inspections(inspector, clock, train.checked, warner)
        self._steps = Steps(
            clock,
            probes,
            checks,
            inspections,
            self._findings,
            train,
            self._validation,
            scaler,
            warner,
        )
        self._closed = False
        with ExitStack() as on_failure:
            on_failure.callback(unobserved, probes.close)
            on_failure.callback(inspections.close)
            unobserved(probes.attach)
            self._steps.prepare()
            on_failure.pop_all()
        # Not `__del__`, which may run after Python has torn down the modules that it needs.
        self._finalizer = weakref.finalize(
            self, write_last_evaluation, clock, validation, os.getpid()
        )
        atexit.register(self._finalizer)  # Registered last, so it runs before the last uploads.

    @property
    def writer(self) -> SummaryWriter:
        """The training run's writer, for text, figures and graphs. Other ranks' write nothing."""
        self._require_open()
        return self._train.files.writer()

    @property
    def findings(self) -> list[Finding]:
        """The warnings and notes so far, the earliest first. They outlast `close`."""
        return list(self._findings.so_far)

    def is_due(self, step: int) -> bool:
        """Whether `summary_interval` makes the report of this training step due.

        The answer is the same on all ranks, so a costly metric or an all-reduce can depend on it.
        """
        return self._clock.is_summary_due(step)

    def on_batch_start(self, step: int, train: bool = True) -> None:
        """Announces a batch, with the `step` that `on_batch_end` will be given. Optional.

        The Monitor then need not guess which step comes next. An evaluation whose batches are
        announced also logs its time, its first batch's activations, and its metrics by epoch.
        """
        step = operator.index(step)
        self._require_open()
        if train:
            self._steps.announce(step)
        else:
            self._steps.pause_training()
            self._validation.announce(_options.step(step))
            self._inspections.announce_validation()

    def before_clipping(self, scaler: Any = None) -> None:
        """Call this just before clipping, to log `total_gradient_norm_before_clipping`.

        If the gradients are still scaled at that point, pass the `GradScaler`.
        """
        if (self._probes.has_recorder or not self._clock.is_idle) and not self._closed:
            unobserved(self._probes.before_clipping, scaler)

    def on_batch_end(
        self,
        step: int,
        metrics: Mapping[str, Any],
        train: bool = True,
        *,
        batch_size: int | None = None,
    ) -> None:
        """Reports a batch. `step` is the training step, during validation too.

        Consecutive validation batches are one evaluation, whose means are written when it ends.
        `batch_size` weights those means; in training it replaces the size of the model's input.
        """
        if type(step) is not int:
            step = operator.index(step)
        if type(metrics) is not dict:
            _options.check_metrics(metrics)
        if batch_size is not None and (batch_size := operator.index(batch_size)) < 0:
            raise ValueError(f"batch_size must not be negative, not {batch_size}")
        if self._closed:
            self._require_open()
        if train:
            self._steps.report(step, metrics, batch_size)
            return
        values = self._leave_training(metrics)
        self._validation.report(
            _options.step(step), values, 1 if batch_size is None else batch_size
        )
        self._inspections.report_validation(step, is_end=False)
        self._steps.resume_training()

    def on_validation_end(self, step: int, metrics: Mapping[str, Any] | None = None) -> None:
        """Ends an evaluation at once, and logs `metrics`, which describe the whole of it.

        Optional: the next training batch, the epoch's end and `close` also end an evaluation.
        """
        _options.check_metrics(metrics := {} if metrics is None else metrics)
        values = self._leave_training(metrics)
        self._validation.end_at(_options.step(step), values)
        self._inspections.report_validation(step, is_end=True)
        self._steps.resume_training()

    def on_epoch_end(self, epoch: int, metrics: Mapping[str, Any] | None = None) -> None:
        """Ends any evaluation, and logs `metrics` as `epoch/<name>` with the epoch as the step."""
        epoch = _options.step(epoch)
        values = self._leave_training(metrics or {}, "epoch/")
        self._validation.claim_stored_values()
        self._train.pending.write(None if "metrics" in self._skipped else values, epoch)
        self._validation.end_epoch(epoch)
        self._divergence.examine(Snapshot(self._clock.step or 0, metrics=values))
        self._steps.resume_training()

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Writes metrics to the training run now, due or not. They count as no batch."""
        self._require_open()
        _options.check_metrics(metrics)
        if "metrics" not in self._skipped:
            self._train.pending.write_only(converted(metrics, self._warner), _options.step(step))

    def flush(self) -> None:
        """Writes what was put in the storage, and flushes both runs. An evaluation goes on."""
        with ExitStack() as flushing:
            flushing.callback(self._validation.run.files.flush)
            flushing.callback(self._train.files.flush)
            self._validation.claim_stored_values()
            self._train.pending.write()
            self._validation.run.pending.write()
            self._steps.check_late_metrics()

    def close(self) -> None:
        """Removes the hooks, ends any evaluation, and finishes the files."""
        was_closed, self._closed = self._closed, True
        atexit.unregister(self._finalizer)
        with ExitStack() as ending:
            ending.callback(self._validation.run.pending.close)
            ending.callback(self._train.pending.close)
            ending.callback(self._validation.write)
            ending.callback(self._validation.claim_stored_values)
            ending.callback(unobserved, self._probes.close)
            if not was_closed:
                ending.callback(lambda: self._steps.tell(self._inspections.finish()))
                ending.callback(self._steps.finish)
                self._steps.check_late_metrics()

    def __enter__(self) -> Self:
        self._require_open()
        self._storage.__enter__()
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        try:
            self.close()
        finally:
            self._storage.__exit__(exc_type, exc_val, exc_tb)

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("the Monitor is closed")

    def _leave_training(self, metrics: Mapping[str, Any], prefix: str = "") -> Metrics:
        self._require_open()
        self._steps.pause_training()
        return converted(metrics, self._warner, prefix)
