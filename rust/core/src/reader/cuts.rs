//! The places where one session went back to an earlier step.

use super::room::push;
use crate::Result;

/// When a point or a marker was logged.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moment {
    /// Which session logged it.
    pub session: usize,
    /// A number that grows within a session.
    pub position: u64,
    pub step: i64,
    pub time: f64,
}

#[derive(Debug)]
struct Cut {
    at: Moment,
    /// How often the clock went back from one cut to the next, up to this one.
    clock_resets: u64,
}

/// A cut at step `s` supersedes the points before it whose step is `s` or more, unless their wall
/// time is later than its own.
///
/// A cut does all the work of an earlier one at a higher step, which is then forgotten. So between
/// two resets of the clock, positions, steps and times all ascend, and a look-up is a binary
/// search. No cut reaches past an earlier cut with a later time.
#[derive(Debug, Default)]
pub(super) struct Cuts(Vec<Cut>);

impl Cuts {
    pub fn add(&mut self, mut at: Moment) -> Result<()> {
        if at.time.is_nan() {
            at.time = f64::INFINITY;
        }
        let resets = |last: &Cut| last.clock_resets + u64::from(at.time < last.at.time);
        let clock_resets = self.0.last().map_or(0, resets);
        let still_needed = |cut: &Cut| cut.clock_resets < clock_resets || cut.at.step < at.step;
        self.0.truncate(self.0.partition_point(still_needed));
        push(&mut self.0, Cut { at, clock_resets })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn supersede(&self, point: &Moment) -> bool {
        let is_before = |cut: &Cut| cut.at.position <= point.position;
        let later = &self.0[self.0.partition_point(is_before)..];
        let in_reach = |cut: &Cut| cut.clock_resets == later[0].clock_resets;
        let too_early = later.partition_point(|cut| in_reach(cut) && cut.at.time < point.time);
        let lowest = later.get(too_early);
        lowest.is_some_and(|cut| in_reach(cut) && cut.at.step <= point.step)
    }
}
