"""The two runs of a Monitor: what is written to each, and when."""

from collections.abc import Iterable, Mapping
from typing import Any

from tallyboard._snapshot import stored, stored_findings, stored_fingerprints
from tallyboard._snapshot.finding import WARNING, Finding
from tallyboard._snapshot.snapshot import Snapshot, Snapshots
from tallyboard.training._checks.blame import Recording
from tallyboard.training._checks.layers.alarms import LayerFinding
from tallyboard.training._checks.names import DIVERGENCE, NEEDS
from tallyboard.training._loop.evaluation import Evaluation
from tallyboard.training._loop.metrics import Metrics, is_loss
from tallyboard.training._output import markdown, tags
from tallyboard.training._output.files import RunFiles
from tallyboard.training._output.overview import GROUP, Overview
from tallyboard.training._output.recording import RecordingTags
from tallyboard.training._pending import Pending
from tallyboard.training._records import Writer
from tallyboard.training._topics import DISTRIBUTIONS, Topics

_STORED = DISTRIBUTIONS | {"overview_ratios"}


class Run:
    """A run's event files, and the records on their way to those and to the user's writers."""

    def __init__(self, files: RunFiles, extra_writers: Iterable[Writer], skipped: Topics) -> None:
        self.files, self.pending = files, Pending([files, *extra_writers])
        self._skipped = skipped
        # The checks that have been at work. The log lists them, so that silence has a meaning.
        self.checked = {DIVERGENCE}
        self._stored_checks: set[str] = set()
        self._findings_step: int | None = None

    def write_findings(self, findings: list[Finding]) -> None:
        """Puts findings in the log, since a job's output is soon lost."""
        self._store_findings(findings, max(finding.step for finding in findings))

    def _store_findings(self, findings: list[Finding], step: int) -> None:
        # A record behind the last one would supersede it, as if the job had been restarted.
        last = self._findings_step
        self._findings_step = step = step if last is None else max(step, last)
        self._stored_checks = set(self.checked)
        checked, skipped = self.checked - self._skipped, self._skipped & NEEDS.keys()
        record = stored_findings.encode(
            stored_findings.Entry(findings, sorted(checked), sorted(skipped))
        )
        self.files.add_bytes(stored_findings.TAG, stored.PLUGIN, record, step)

    def _write_now(self, values: Mapping[str, Any], step: int) -> None:
        """Writes values, and not what the user has put in the storage."""
        if not values:
            return
        texts = {tag: value for tag, value in values.items() if isinstance(value, str)}
        self.pending.write_only({tag: values[tag] for tag in values if tag not in texts}, step)
        for tag, text in texts.items():
            self.files.add_text(tag, text, step)

    def _store(self, snapshot: Snapshot) -> None:
        self.files.add_bytes(stored.TAG, stored.PLUGIN, stored.encode(snapshot), snapshot.step)


class TrainingRun(Run):
    """The overview and the stored snapshot wait for rows that come with a later report."""

    def __init__(
        self,
        files: RunFiles,
        extra_writers: Iterable[Writer],
        skipped: Topics,
        topics: Topics,
        has_recorder: bool,
    ) -> None:
        super().__init__(files, extra_writers, skipped)
        self._overview = (
            Overview(skipped, has_recorder) if "overview" in topics and files.writes else None
        )
        self._has_overview_group = "overview" in topics or has_recorder
        self._unstored: Snapshot | None = None
        self._loss_name: str | None = None
        self._recording_tags = RecordingTags()
        # For each parameter group, the last step whose learning rate has been written.
        self._rate_steps: dict[int, int] = {}

    def restart(self) -> None:
        """Lets steps be written again, for training that has gone back to a checkpoint."""
        self._recording_tags, self._rate_steps = RecordingTags(), {}
        if self._overview is not None:
            self._overview.restart()

    def write(self, snapshots: Snapshots, step: int, due: Topics, nan_has_spread: bool) -> None:
        """Writes the snapshots of the report of `step`, and what was put in the storage."""
        for snapshot in snapshots.in_order():
            if snapshot.step != step:
                self.pending.write_only(self._values_of(snapshot), snapshot.step)
        self.pending.write(self._values_of(snapshots[step]), step)
        for prints in snapshots[step].fingerprints:
            record = stored_fingerprints.encode(prints)
            self.files.add_bytes(stored_fingerprints.TAG, stored.PLUGIN, record, prints.step)
        if self._overview is not None and "overview" in due:
            self._finish_overview(self._overview)
            self._overview.begin(step)
        for snapshot in snapshots.in_order():
            if self._overview is not None:
                self._overview.add(snapshot, nan_has_spread)
            self._keep_for_storing(snapshot)
        self._store_checked(step)

    def finish_step(self) -> None:
        """Writes the overview and the stored snapshot, if they are waiting."""
        self._finish_storing()
        if self._overview is not None:
            self._finish_overview(self._overview)

    def take_layer_findings(self) -> list[LayerFinding]:
        """Those of the overviews that have been written since the last call."""
        return [] if self._overview is None else self._overview.alarms.take()

    def write_recording(self, recording: Recording, trouble_step: int) -> None:
        """Writes the flight recorder's steps."""
        if self._overview is not None and recording.has_nan:
            self._overview.nan_source = recording.culprit and recording.culprit.series.name
        for step, values in self._recording_tags.values(recording, trouble_step):
            self._write_now(values, step)

    def write_findings(self, findings: list[Finding]) -> None:
        """The overview also shows the first warning of each check."""
        super().write_findings(findings)
        firsts = {each.check: each for each in reversed(findings) if each.level == WARNING}
        for finding in sorted(firsts.values(), key=lambda each: each.step):
            if self._has_overview_group:
                text = markdown.escaped(finding.message)
                self._write_now({f"{GROUP}warnings": text}, finding.step)

    def _finish_overview(self, overview: Overview) -> None:
        values, step = overview.finish()
        self._write_now(values, step)
        if values:
            self.checked |= overview.checked
            self._store_checked(step)

    def _store_checked(self, step: int) -> None:
        if self.checked != self._stored_checks and self.files.has_begun:
            self._store_findings([], step)

    def _values_of(self, snapshot: Snapshot) -> tags.Values:
        # A spike brings the rates of earlier steps. A point behind its tag's last one would make
        # TensorBoard drop those after it.
        step, last = snapshot.step, self._rate_steps
        rates = snapshot.learning_rates.items()
        snapshot.learning_rates = {n: rate for n, rate in rates if n not in last or step > last[n]}
        last |= dict.fromkeys(snapshot.learning_rates, step)
        values = tags.values_of(snapshot)
        if self._has_overview_group:
            numbers = {n: v for n, v in tags.logged_metrics(snapshot).items() if type(v) is float}
            self._loss_name = self._loss_name or min(
                filter(is_loss, numbers), key=len, default=None
            )
            if self._loss_name in numbers:
                # TensorBoard orders cards by tag. The second tag is the one that was released.
                values[f"{GROUP}_loss"] = values[f"{GROUP}loss"] = numbers[self._loss_name]
        return values

    def _keep_for_storing(self, snapshot: Snapshot) -> None:
        """A stored row has the step at which its tags were logged."""
        if self._unstored is None or self._unstored.step != snapshot.step:
            if not (self.files.writes and any(r.topics & _STORED for r in snapshot.rows.values())):
                return
            self._finish_storing()
            self._unstored = Snapshot(snapshot.step)
        self._unstored.add_rows(snapshot.rows)

    def _finish_storing(self) -> None:
        snapshot, self._unstored = self._unstored, None
        if snapshot is not None:
            self._store(snapshot)


class ValidationRun(Run):
    """Each evaluation is one point of each curve."""

    def __init__(self, files: RunFiles, extra_writers: Iterable[Writer], skipped: Topics) -> None:
        super().__init__(files, extra_writers, skipped)
        self._of_this_epoch: Metrics = {}

    def write_activations(self, snapshot: Snapshot) -> None:
        """Takes the rows of an evaluation's first batch. Their tags are written at its end."""
        self.pending.put(tags.values_of(snapshot), snapshot.step)
        self._store(snapshot)

    def write_evaluation(self, evaluation: Evaluation, of_the_whole: Metrics | None = None) -> None:
        """Writes an evaluation that has ended."""
        snapshot = evaluation.snapshot(of_the_whole)
        if "metrics" in self._skipped:
            snapshot.metrics = {}
        if "speed" in self._skipped:
            snapshot.speed = {}
        if evaluation.is_announced or of_the_whole is not None:
            self._of_this_epoch |= snapshot.metrics
        self.pending.write(tags.values_of(snapshot), snapshot.step)

    def write_epoch(self, epoch: int) -> None:
        """Logs the epoch's last value of each metric again, with the epoch as the step."""
        metrics, self._of_this_epoch = self._of_this_epoch, {}
        self.pending.write({f"epoch/{name}": value for name, value in metrics.items()}, epoch)
