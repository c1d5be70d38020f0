//! Collects the points of one kind, run after run.

use std::mem;
use std::sync::Arc;

use super::catalog::{Catalog, Choose, Kind, LeftOut};
use super::cursor::{Record, Sink};
use super::cuts::Moment;
use super::points::{Decoded, Point, decode};
use super::restarts::{Fate, History};
use super::room::push;
use crate::format::views::EventView;
use crate::{Error, Result};

/// Points in the order in which they were logged.
#[derive(Debug, Default)]
pub struct Rows {
    /// The tags that `tags` counts through. Each run adds its own.
    pub names: Vec<Arc<str>>,
    /// For each row, an index into `names`.
    pub tags: Vec<u32>,
    /// For each row, its step.
    pub steps: Vec<i64>,
    /// For each row, its wall time.
    pub times: Vec<f64>,
    /// For each row of scalars, its value.
    pub numbers: Vec<f64>,
    /// For each row of another kind, its value.
    pub points: Vec<Point>,
}

/// The sink behind `tallyboard.reader`.
pub struct Columns {
    kind: Kind,
    wanted: Choose<bool>,
    keep_superseded: bool,
    rows: Rows,
    run: Run,
}

/// What is known of the run that is being read. A point's position is the number of its row.
#[derive(Default)]
struct Run {
    first_row: usize,
    /// A series' state says whether it is wanted.
    catalog: Catalog<bool>,
    history: History,
    /// The first row of each stretch of rows from one session, and that session.
    stretches: Vec<(usize, usize)>,
}

impl Columns {
    /// Collects `kind`, for the tags that are `wanted`.
    pub fn new(kind: Kind, wanted: Choose<bool>, keep_superseded: bool) -> Self {
        Self {
            kind,
            wanted,
            keep_superseded,
            rows: Rows::default(),
            run: Run::default(),
        }
    }

    /// Ends a run. Returns how many rows it added, and the values that did not become rows.
    pub fn end_run(&mut self) -> Result<(usize, Vec<LeftOut>)> {
        let (mut run, rows) = (mem::take(&mut self.run), &mut self.rows);
        let verdict = run.history.into_verdict()?;
        if !self.keep_superseded && verdict.may_supersede() {
            let (mut stretches, mut session) = (run.stretches.into_iter().peekable(), 0);
            rows.retain_from(run.first_row, |rows, row| {
                while let Some(stretch) = stretches.next_if(|&(first, _)| first <= row) {
                    session = stretch.1;
                }
                let series = rows.tags[row] as usize - rows.names.len();
                let point = Moment {
                    session,
                    position: row as u64,
                    step: rows.steps[row],
                    time: rows.times[row],
                };
                let is_kept = verdict.fate(series, &point) == Fate::Kept;
                run.catalog.series[series].superseded += u64::from(!is_kept);
                is_kept
            });
        }
        for series in &run.catalog.series {
            push(&mut rows.names, Arc::clone(&series.tag))?;
        }
        self.run.first_row = rows.tags.len();
        Ok((rows.tags.len() - run.first_row, run.catalog.left_out()?))
    }

    /// Hands over the rows of all runs. The last one must have been ended.
    pub fn take_rows(&mut self) -> Rows {
        self.run = Run::default();
        mem::take(&mut self.rows)
    }
}

impl Sink for Columns {
    #[inline(always)]
    fn take(&mut self, record: &Record<'_>) -> Result<()> {
        let (event, rows, run) = (&record.event, &mut self.rows, &mut self.run);
        let at = run.history.sessions.see(record, rows.tags.len() as u64)?;
        for value in record.values {
            let is_wanted = |kind| Ok(kind == self.kind && (self.wanted)(value.tag)?);
            let number = run.catalog.file(value, is_wanted)?;
            let series = &mut run.catalog.series[number];
            if !series.state {
                continue;
            }
            run.history.note(number, self.kind, &at)?;
            if run.stretches.last().map_or(0, |last| last.1) != at.session {
                push(&mut run.stretches, (rows.tags.len(), at.session))?;
            }
            match decode(self.kind, value) {
                Ok(Decoded::Number(value)) => {
                    push(&mut rows.numbers, value)?;
                    rows.add(number, event)?;
                }
                Ok(decoded) => decoded.for_each_point(|point| {
                    push(&mut rows.points, point)?;
                    rows.add(number, event)
                })?,
                Err(reason) => series.refuse(reason),
            }
        }
        Ok(())
    }
}

impl Rows {
    #[inline(always)]
    fn add(&mut self, series: usize, event: &EventView) -> Result<()> {
        let tag = u32::try_from(self.names.len() + series);
        let tag = tag.map_err(|_| Error::invalid("the logs have over 2^32 tags"))?;
        push(&mut self.steps, event.step)?;
        push(&mut self.times, event.wall_time)?;
        // This column is the last to grow, because its length counts the rows.
        push(&mut self.tags, tag)
    }

    /// In place, so that a restart costs no memory. `keep` gets each row's number in turn.
    fn retain_from(&mut self, start: usize, mut keep: impl FnMut(&Self, usize) -> bool) {
        let mut kept = start;
        for row in start..self.tags.len() {
            if keep(self, row) {
                self.tags[kept] = self.tags[row];
                self.steps[kept] = self.steps[row];
                self.times[kept] = self.times[row];
                match self.points.is_empty() {
                    true => self.numbers[kept] = self.numbers[row],
                    false => self.points.swap(kept, row),
                }
                kept += 1;
            }
        }
        self.tags.truncate(kept);
        self.steps.truncate(kept);
        self.times.truncate(kept);
        self.numbers.truncate(kept);
        self.points.truncate(kept);
    }
}
