//! Puts a run's sessions in order, although their clocks may differ.

use super::sessions::Session;
use crate::Result;
use crate::error::try_collect;

/// When a session was at work.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub start: f64,
    pub end: f64,
    /// Its place among all sessions, by start and then by name.
    pub rank: usize,
    pub clock_is_behind: bool,
}

impl Span {
    /// Whether this began after `earlier` ended. Of two that begin together, neither follows the
    /// other, unless their clocks stand still and only the names tell their order.
    pub fn follows(&self, earlier: &Self) -> bool {
        earlier.end <= self.start && (earlier.start < self.start || self.start == self.end)
    }

    /// For a session that may really have come after the one that began at `start`. It counts as
    /// overlapping that one, so that neither supersedes the other.
    fn doubt(&mut self, start: f64) {
        self.end = self.end.max(start.next_up());
        self.clock_is_behind = true;
    }
}

pub(super) fn spans_of(sessions: &[Session]) -> Result<Vec<Span>> {
    let unranked = |(start, end)| Span {
        start,
        end,
        rank: 0,
        clock_is_behind: false,
    };
    let mut spans = try_collect(sessions.iter().map(Session::span).map(unranked))?;
    let by_name = |number: usize| (sessions[number].file, number);
    let mut order = try_collect(0..sessions.len())?;
    order.sort_unstable_by_key(|&number| by_name(number));
    doubt_by_names(sessions, &order, &mut spans);

    order.sort_unstable_by(|&a, &b| {
        let by_start = spans[a].start.total_cmp(&spans[b].start);
        by_start.then(by_name(a).cmp(&by_name(b)))
    });
    doubt_by_steps(sessions, &order, &mut spans);
    for (rank, &number) in order.iter().enumerate() {
        spans[number].rank = rank;
    }
    Ok(spans)
}

/// Doubts a session that is earlier than another by its times, but later by its name and steps.
fn doubt_by_names(sessions: &[Session], by_name: &[usize], spans: &mut [Span]) {
    let mut newest: Option<usize> = None;
    for &this in by_name
        .iter()
        .filter(|&&n| sessions[n].first_step.is_some())
    {
        let Some(other) = newest.filter(|&other| spans[this].start < spans[other].start) else {
            newest = Some(this);
            continue;
        };
        if sessions[this].first_step > sessions[other].first_step
            || sessions[this].highest_step > sessions[other].highest_step
        {
            let start = spans[other].start;
            spans[this].doubt(start);
        }
    }
}

/// Doubts a session that goes on from the run's first steps, although it is earlier than those by
/// its times. Other writers take a file's name from the same clock, so the names cannot tell.
fn doubt_by_steps(sessions: &[Session], by_time: &[usize], spans: &mut [Span]) {
    let has_curve = |&&n: &&usize| sessions[n].highest_step > sessions[n].first_step;
    let curves = by_time.iter().filter(has_curve);
    let Some(&first) = curves.min_by_key(|&&n| sessions[n].first_step) else {
        return;
    };
    let start = spans[first].start;
    for &this in by_time {
        if spans[this].start < start
            && sessions[this].first_step > sessions[first].first_step
            && sessions[this].highest_step > sessions[first].highest_step
        {
            spans[this].doubt(start);
        }
    }
}
