//! Finds what makes TensorBoard's readers drop or hide the data of a run.

use std::collections::BTreeSet;
use std::mem;

use prost::Message;

use super::catalog::{Catalog, Kind, Unreadable, legacy_kind};
use super::cursor::{Record, Sink};
use super::points::{Decoded, decode};
use super::restarts::Cuts;
use crate::Result;
use crate::format::messages::TensorProto;
use crate::format::tensor::DT_FLOAT;
use crate::format::views::{PayloadView, Purpose, ValueView};

/// Something about a tag that at least one of TensorBoard's readers handles badly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Problem {
    /// A step is below the one before, and no purge marker explains that.
    StepGoesBack,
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
    const ALL: [Self; 8] = [
        Self::StepGoesBack,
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
    /// The wall time of its first record.
    pub started: f64,
    /// The wall time of its last summary.
    pub last_summary: Option<f64>,
}

#[derive(Default)]
struct Findings {
    count: u64,
    /// The last step, and how many markers came before it.
    last: Option<(i64, u64)>,
    problems: [u64; Problem::ALL.len()],
}

/// The sink behind `tallyboard check`.
#[derive(Default)]
pub struct Audit {
    catalog: Catalog<Findings>,
    /// For each tag, the first kind that it showed.
    first_kinds: Vec<Option<Kind>>,
    file: FileFacts,
    markers: Cuts,
    marker_count: u64,
    /// The series that the first marker cut.
    cut_by_first: Vec<(usize, i64)>,
    columns: Option<BTreeSet<String>>,
}

impl Audit {
    /// Ends a file.
    pub fn end_file(&mut self) -> FileFacts {
        mem::take(&mut self.file)
    }

    /// Each problem so far, with its tag and how many values have it.
    pub fn problems(&self) -> Vec<(Problem, &str, u64)> {
        let mut found = Vec::new();
        for series in &self.catalog.series {
            let (count, mut problems) = (series.state.count, series.state.problems);
            if count > kept_by_default(series.kind) {
                problems[Problem::Sampled as usize] = count;
            }
            let counted = Problem::ALL.into_iter().zip(problems);
            found.extend(counted.filter_map(|(p, n)| (n > 0).then_some((p, &*series.tag, n))));
        }
        let lone = |&(series, _): &(usize, i64)| &*self.catalog.series[series].tag;
        found.extend(
            self.cut_by_first
                .iter()
                .map(|cut| (Problem::LoneMarker, lone(cut), 1)),
        );
        found
    }

    /// The values that no reader can use.
    pub fn unreadable(&self) -> Vec<Unreadable> {
        self.catalog.unreadable()
    }

    /// The hyperparameters that the run's first experiment record names.
    pub fn experiment_columns(&self) -> Option<&BTreeSet<String>> {
        self.columns.as_ref()
    }

    fn take_marker(&mut self, step: i64) {
        if self.marker_count == 0 {
            let series = self.catalog.series.iter().enumerate();
            let cut = series.filter(|(_, s)| s.state.last.is_some_and(|(last, _)| last >= step));
            self.cut_by_first = cut.map(|(number, _)| (number, step)).collect();
        } else if self.cut_by_first.first().is_some_and(|cut| step <= cut.1) {
            self.cut_by_first.clear();
        }
        self.marker_count += 1;
        self.markers.add(self.marker_count, step);
    }

    fn take_value(&mut self, value: &ValueView, step: i64) -> Result<()> {
        let number = self.catalog.file(value, |_| Ok(Findings::default()))?;
        let series = &mut self.catalog.series[number];
        let (kind, findings) = (series.kind, &mut series.state);
        let last = findings.last.replace((step, self.marker_count));
        findings.count += 1;
        let mut note = |problem, found| findings.problems[problem as usize] += u64::from(found);

        let shown = legacy_kind(value.payload).or(value.metadata().as_ref().map(Kind::declared_by));
        if series.tag_number == self.first_kinds.len() {
            note(Problem::Hidden, shown.is_none());
            self.first_kinds.push(None);
        }
        if let Some(shown) = shown {
            let first = self.first_kinds[series.tag_number].get_or_insert(shown);
            note(Problem::MixedKinds, shown != *first);
        }
        if let Some((last, markers)) = last
            && kind != Kind::Hparams
            && self.markers.spare(markers, last)
        {
            note(Problem::StepGoesBack, step < last);
            // The Monitor may store several records at one step.
            note(
                Problem::StepRepeats,
                step == last && kind != Kind::Tallyboard,
            );
        }
        match (decode(kind, value), value.payload) {
            (Ok(Decoded::Number(_)), PayloadView::Tensor(tensor)) => {
                let plain = |t: TensorProto| t.dtype == DT_FLOAT && t.shape().count() == 0;
                note(
                    Problem::WideScalar,
                    !TensorProto::decode(tensor).is_ok_and(plain),
                );
            }
            (Ok(Decoded::Histogram(buckets)), _) => {
                let drawable = |row: &[f64; 3]| row.iter().all(|&x| (x as f32).is_finite());
                note(
                    Problem::UndrawableHistogram,
                    !buckets.into_rows().iter().all(drawable),
                );
            }
            (Ok(Decoded::Hparams(data)), _) if self.columns.is_none() => {
                let infos = data.experiment.map(|experiment| experiment.hparam_infos);
                self.columns = infos.map(|all| all.into_iter().map(|info| info.name).collect());
            }
            (Ok(_), _) => {}
            (Err(reason), _) => series.refuse(reason),
        }
        Ok(())
    }
}

impl Sink for Audit {
    fn take(&mut self, record: &Record<'_>) -> Result<()> {
        let (event, file) = (&record.event, &mut self.file);
        if file.records == 0 {
            file.started = event.wall_time;
        }
        file.records += 1;
        file.nan_times += u64::from(event.wall_time.is_nan());
        file.infinite_times += u64::from(event.wall_time.is_infinite());
        match event.purpose {
            Purpose::Version(version) => file.has_version |= is_current(version),
            Purpose::Summary => file.last_summary = Some(event.wall_time),
            Purpose::Restart => self.take_marker(event.step),
            Purpose::Other => {}
        }
        let mut values = record.values.iter();
        values.try_for_each(|value| self.take_value(value, event.step))
    }
}

/// Whether TensorBoard's Python readers trust purge markers, and not the order of steps.
pub(super) fn is_current(version: &str) -> bool {
    let number = version.rsplit("brain.Event:").next();
    number.is_some_and(|number| number.parse().is_ok_and(|number: f64| number >= 2.0))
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
