//! Finds what makes TensorBoard's readers drop or hide the data of a run.

use super::catalog::{Catalog, Kind, LeftOut, legacy_kind};
use super::cursor::{Record, Sink};
use super::points::{Decoded, decode};
use super::restarts::{Fate, Judge};
use super::room::{push, require_room};
use crate::Result;
use crate::format::tensor::{DT_FLOAT, TensorView};
use crate::format::views::{PayloadView, Purpose, ValueView, is_current};

/// Something about a tag that at least one of TensorBoard's readers handles badly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Problem {
    /// A later point supersedes the value, and no purge marker does.
    StepGoesBack,
    /// The same, and so most of the tag's values are superseded.
    StepsStartAgain,
    /// A step is below the one before, although that is no restart.
    StepsInterleave,
    /// A step equals the one before.
    StepRepeats,
    /// The run's first purge marker applies to the tag, and no second one does.
    LoneMarker,
    /// A value is of another kind than the tag's first.
    MixedKinds,
    /// The tag's first value is a tensor without metadata, or is empty.
    Hidden,
    /// A scalar is a tensor, but not a float32 of rank zero.
    WideScalar,
    /// A histogram has a bound that is not finite in float32.
    UndrawableHistogram,
    /// The tag has more points than TensorBoard keeps by default.
    Sampled,
}

impl Problem {
    const ALL: [Self; 10] = [
        Self::StepGoesBack,
        Self::StepsStartAgain,
        Self::StepsInterleave,
        Self::StepRepeats,
        Self::LoneMarker,
        Self::MixedKinds,
        Self::Hidden,
        Self::WideScalar,
        Self::UndrawableHistogram,
        Self::Sampled,
    ];
}

/// What matters about one file as a whole.
#[derive(Clone, Debug, Default)]
pub struct FileFacts {
    /// How many records it has.
    pub records: u64,
    /// Whether one of them says that the format is version 2 or later.
    pub has_version: bool,
    /// How many wall times are NaN.
    pub nan_times: u64,
    /// How many wall times are infinite.
    pub infinite_times: u64,
}

#[derive(Default)]
struct Findings {
    count: u64,
    /// The step of the last value that is not superseded.
    last_kept: Option<i64>,
    /// The step of the last value.
    last: Option<i64>,
    problems: [u64; Problem::ALL.len()],
}

/// The sink behind `tallyboard check`.
#[derive(Default)]
pub struct Audit {
    catalog: Catalog<Findings>,
    judge: Judge,
    /// For each tag, the first kind that it showed.
    first_kinds: Vec<Option<Kind>>,
    files: Vec<FileFacts>,
    /// The step of the run's first marker, and whether a second has done its work.
    first_marker: Option<(i64, bool)>,
    columns: Option<Vec<String>>,
}

impl Audit {
    /// Ends a pass, and says whether the run must be read again to count superseded values.
    pub fn end_pass(&mut self) -> Result<bool> {
        let again = self.judge.verdict().is_none() && self.judge.rewind()?.may_supersede();
        if again {
            self.catalog.rewind();
            (self.catalog.series.iter_mut()).for_each(|series| series.state = Findings::default());
            (self.first_kinds, self.files, self.first_marker) = Default::default();
        }
        Ok(again)
    }

    /// The files by number, up to the last that has a record.
    pub fn files(&self) -> &[FileFacts] {
        &self.files
    }

    /// For each writer that logged a value: its file's number, and when it began and ended.
    pub fn spans(&self) -> impl Iterator<Item = (usize, f64, f64)> {
        let sessions = self.judge.verdict().into_iter().flat_map(|v| &v.sessions);
        let with_values = sessions.filter(|session| session.highest_step.is_some());
        with_values.map(|session| (session.file, session.span().0, session.span().1))
    }

    /// Each problem, with its tag and how many values have it.
    pub fn problems(&self) -> impl Iterator<Item = (Problem, &str, u64)> {
        self.catalog.series.iter().flat_map(|series| {
            let (count, mut problems) = (series.state.count, series.state.problems);
            if count > kept_by_default(series.kind) {
                problems[Problem::Sampled as usize] = count;
            }
            if 2 * series.superseded > count {
                problems.swap(
                    Problem::StepGoesBack as usize,
                    Problem::StepsStartAgain as usize,
                );
            }
            if series.superseded == 0 || self.first_marker.is_some_and(|marker| marker.1) {
                problems[Problem::LoneMarker as usize] = 0;
            }
            let counted = Problem::ALL.into_iter().zip(problems);
            counted.filter_map(|(problem, n)| (n > 0).then_some((problem, &*series.tag, n)))
        })
    }

    /// Whether `rewrite` would leave out most of some tag's values as superseded.
    pub fn would_lose_most(&self) -> bool {
        let mut series = self.catalog.series.iter();
        series.any(|series| 2 * series.superseded > series.state.count)
    }

    /// The values that are superseded, or that no reader can use.
    pub fn left_out(&self) -> Result<Vec<LeftOut>> {
        self.catalog.left_out()
    }

    /// The hyperparameters that the run's first experiment record names.
    pub fn experiment_columns(&self) -> Option<&[String]> {
        self.columns.as_deref()
    }

    fn take_marker(&mut self, step: i64) {
        if let Some((first, is_repeated)) = &mut self.first_marker {
            *is_repeated |= step <= *first;
            return;
        }
        self.first_marker = Some((step, false));
        for findings in self.catalog.series.iter_mut().map(|s| &mut s.state) {
            findings.problems[Problem::LoneMarker as usize] = (findings.last >= Some(step)).into();
        }
    }

    fn take_value(&mut self, value: &ValueView, step: i64) -> Result<()> {
        let number = self.catalog.file(value, |_| Ok(Findings::default()))?;
        let series = &mut self.catalog.series[number];
        let (kind, findings) = (series.kind, &mut series.state);
        (findings.count, findings.last) = (findings.count + 1, Some(step));
        let mut note = |problem, found| findings.problems[problem as usize] += u64::from(found);

        let fate = self.judge.fate(number, kind)?;
        series.superseded += u64::from(fate != Fate::Kept);
        note(Problem::StepGoesBack, fate == Fate::Replaced);
        // No dashboard draws these two kinds by step.
        if fate == Fate::Kept
            && !matches!(kind, Kind::Hparams | Kind::Tallyboard)
            && let Some(last) = findings.last_kept.replace(step)
        {
            note(Problem::StepsInterleave, step < last);
            note(Problem::StepRepeats, step == last);
        }
        let shown = legacy_kind(value.payload).or(value.metadata().as_ref().map(Kind::declared_by));
        if series.tag_number == self.first_kinds.len() {
            note(Problem::Hidden, shown.is_none());
            push(&mut self.first_kinds, None)?;
        }
        if let (Some(shown), Some(first)) = (shown, self.first_kinds.get_mut(series.tag_number)) {
            note(Problem::MixedKinds, shown != *first.get_or_insert(shown));
        }
        match (decode(kind, value), value.payload) {
            (Ok(Decoded::Number(_)), PayloadView::Tensor(tensor)) => {
                let plain = |t: TensorView| t.dtype == DT_FLOAT && t.rank == 0;
                note(
                    Problem::WideScalar,
                    !TensorView::parse(tensor).is_ok_and(plain),
                );
            }
            (Ok(Decoded::Histogram(buckets)), _) => {
                let drawable = |row: &[f64; 3]| row.iter().all(|&x| (x as f32).is_finite());
                note(
                    Problem::UndrawableHistogram,
                    !buckets.to_rows()?.iter().all(drawable),
                );
            }
            (Ok(Decoded::Hparams(data)), _) if self.columns.is_none() => {
                if let Some(names) = data.experiment_columns() {
                    let columns = self.columns.insert(Vec::new());
                    for name in names {
                        require_room(name.len())?;
                        push(columns, name.to_owned())?;
                    }
                }
            }
            (Ok(_), _) => {}
            (Err(reason), _) => series.refuse(reason),
        }
        Ok(())
    }
}

impl Sink for Audit {
    fn take(&mut self, record: &Record<'_>) -> Result<()> {
        self.judge.see(record)?;
        while self.files.len() <= record.file {
            push(&mut self.files, FileFacts::default())?;
        }
        let (event, file) = (&record.event, &mut self.files[record.file]);
        file.records += 1;
        file.nan_times += u64::from(event.wall_time.is_nan());
        file.infinite_times += u64::from(event.wall_time.is_infinite());
        match event.purpose {
            Purpose::Version(version) => file.has_version |= is_current(version),
            Purpose::Restart => self.take_marker(event.step),
            Purpose::Summary | Purpose::Other => {}
        }
        let mut values = record.values.iter();
        values.try_for_each(|value| self.take_value(value, event.step))
    }
}

/// The least that either of TensorBoard's readers keeps of a tag.
fn kept_by_default(kind: Kind) -> u64 {
    match kind {
        Kind::Scalar => 1000,
        Kind::Histogram => 100,
        Kind::Image | Kind::Audio | Kind::Text => 10,
        Kind::Hparams | Kind::Tallyboard | Kind::Other => u64::MAX,
    }
}
