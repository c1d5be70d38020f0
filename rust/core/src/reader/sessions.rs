//! Tells which writer logged a record, and when each writer was at work.
//!
//! A *session* is what follows one header. That is usually a file. But joined files hold several,
//! and a log in an object store has one session in several pieces.

use super::cursor::Record;
use super::cuts::{Cuts, Moment};
use super::room::push;
use crate::Result;
use crate::format::views::Purpose;

/// The writer that a header names if `rewrite` has left out all superseded points of its session.
/// A step that goes back there comes from merged workers, and is no restart.
pub(super) const SETTLED: &str = "tallyboard.rewrite:1";

#[derive(Debug)]
pub(super) struct Session {
    /// The file in which it starts. Files are numbered in the order of their names.
    pub file: usize,
    header_time: Option<f64>,
    pub is_settled: bool,
    /// The earliest wall time of any record.
    start: f64,
    /// The latest wall time of a value.
    end: f64,
    /// The step of the first marker or value.
    pub first_step: Option<i64>,
    /// The highest step of a value. `None` if there is no value.
    pub highest_step: Option<i64>,
    /// The marker that came before all values.
    pub opening_marker: Option<Moment>,
    pub lowest_marker: Option<i64>,
    /// The markers that came after a value.
    pub markers: Cuts,
}

impl Session {
    /// When it began and ended.
    pub fn span(&self) -> (f64, f64) {
        let start = if self.start.is_finite() {
            self.start
        } else {
            0.0
        };
        (start, self.end.max(start))
    }

    #[cold]
    fn add_marker(&mut self, at: Moment) -> Result<()> {
        self.first_step.get_or_insert(at.step);
        self.lowest_marker = Some(at.step.min(self.lowest_marker.unwrap_or(at.step)));
        if self.highest_step.is_some() {
            return self.markers.add(at);
        }
        self.opening_marker.get_or_insert(at);
        Ok(())
    }
}

#[derive(Debug, Default)]
pub(super) struct Sessions {
    pub all: Vec<Session>,
    /// The latest session of each series of pieces, by the number of its first file.
    latest: Vec<Option<usize>>,
}

impl Sessions {
    /// Takes the next record. Its `position` must be above those of the earlier points.
    #[inline(always)]
    pub fn see(&mut self, record: &Record, position: u64) -> Result<Moment> {
        let (step, time) = (record.event.step, record.event.wall_time);
        let number = match self.latest.get(record.first_piece) {
            Some(&Some(latest)) if !matches!(record.event.purpose, Purpose::Version(_)) => latest,
            _ => self.continue_or_begin(record)?,
        };
        let at = Moment {
            session: number,
            position,
            step,
            time,
        };
        let session = &mut self.all[number];
        // A record without a wall time reads as zero.
        if time < session.start && time != 0.0 && time.is_finite() {
            session.start = time;
        }
        if !record.values.is_empty() {
            if time > session.end && time.is_finite() {
                session.end = time;
            }
            session.first_step.get_or_insert(step);
            session.highest_step = session.highest_step.max(Some(step));
        } else if matches!(record.event.purpose, Purpose::Restart) {
            session.add_marker(at)?;
        }
        Ok(at)
    }

    #[cold]
    fn continue_or_begin(&mut self, record: &Record) -> Result<usize> {
        let is_header = matches!(record.event.purpose, Purpose::Version(_));
        let header_time = is_header.then_some(record.event.wall_time);
        while self.latest.len() <= record.first_piece {
            push(&mut self.latest, None)?;
        }
        // Each piece repeats the header, and so does a writer that purges.
        if let Some(latest) = self.latest[record.first_piece]
            && self.all[latest].header_time == header_time
            && (record.starts_file || self.all[latest].highest_step.is_none())
        {
            return Ok(latest);
        }
        let session = Session {
            file: record.file,
            header_time,
            is_settled: is_header && record.event.writer() == Some(SETTLED),
            start: f64::INFINITY,
            end: f64::NEG_INFINITY,
            first_step: None,
            highest_step: None,
            opening_marker: None,
            lowest_marker: None,
            markers: Cuts::default(),
        };
        push(&mut self.all, session)?;
        Ok(*self.latest[record.first_piece].insert(self.all.len() - 1))
    }
}
