//! Elements of one or two bytes: count each bit pattern, then bin the few distinct values.
//!
//! The loop over the array does one increment a value and nothing else, whatever the rule.

use std::ops::Range;

use super::Stats;
use super::binning::Binning;
use super::counts::Counts;
use super::extras::Extras;
use super::kernels::{Counters, pitch};
use super::parallel::Crew;
use crate::Result;
use crate::array::{ArrayView, Word};
use crate::error::try_with_capacity;

/// Below this, clearing and folding 65,536 counters costs more than converting to float32.
const FEWEST_16_BIT_VALUES: usize = 1 << 19;

/// The distinct values of an array, each with its count.
pub(super) struct Patterns(Vec<(f64, u64)>);

pub(super) fn pay_off(view: &ArrayView) -> bool {
    match view.element.size() {
        1 => true,
        2 => view.stored_len() >= FEWEST_16_BIT_VALUES,
        _ => false,
    }
}

pub(super) fn count(view: &ArrayView, extras: &mut Extras, crew: Crew) -> Result<Patterns> {
    match view.element.size() {
        1 => count_words::<u8, { pitch(1 << 8) }>(view, extras, crew),
        _ => count_words::<u16, { pitch(1 << 16) }>(view, extras, crew),
    }
}

fn count_words<W: Word + Into<usize>, const PITCH: usize>(
    view: &ArrayView,
    extras: &mut Extras,
    crew: Crew,
) -> Result<Patterns> {
    let (len, patterns) = (view.stored_len(), 1 << (8 * size_of::<W>()));
    let crew = crew.sized(len / 2, 8 * patterns);
    let mut workers = crew.workers(|| Counters::<PITCH>::new(patterns))?;
    let job = |counters: &mut Counters<PITCH>, range: Range<usize>| {
        counters.make_room(range.len())?;
        view.for_each_block::<W>(range, &mut |block| counters.count_words(block));
        Ok(())
    };
    extras.run_chunks(view, crew, &mut workers, job, |()| ())?;
    let (total, others) = workers.split_first_mut().expect("at least one worker");
    for other in others {
        total.take_in(other)?;
    }
    let mut distinct = 0;
    total.for_each_used(|_, _| distinct += 1);
    let mut seen = try_with_capacity(distinct)?;
    total.for_each_used(|bits, count| {
        seen.push((view.element.narrow_value(bits as u16).into(), count))
    });
    Ok(Patterns(seen))
}

impl Patterns {
    pub fn stats(&self) -> Stats {
        let mut stats = Stats::EMPTY;
        for &(value, count) in &self.0 {
            stats.add(value, count);
        }
        stats
    }

    /// How many magnitudes are at most `limit`.
    pub fn count_up_to(&self, limit: f64) -> u64 {
        let within = self.0.iter().filter(|(value, _)| value.abs() <= limit);
        within.map(|(_, count)| count).sum()
    }

    pub fn counts(&self, binning: &Binning) -> Result<Counts> {
        let mut parts = try_with_capacity(self.0.len())?;
        parts.extend(
            self.0
                .iter()
                .filter_map(|&(value, count)| Some((binning.bucket_of(value)?, count))),
        );
        Counts::sum_of(&mut [parts.iter().copied()])
    }
}
