//! Elements of one or two bytes: count each bit pattern, then bin the few distinct values.
//!
//! The loop over the array does one increment a value and nothing else, whatever the rule.

use super::Stats;
use super::binning::Binning;
use super::kernels::{Counters, pitch};
use super::parallel::{self, Chunks};
use crate::Result;
use crate::array::{ArrayView, Word};
use crate::error::try_filled;
use crate::runtime::Runtime;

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

pub(super) fn count(view: &ArrayView, runtime: Runtime) -> Result<Patterns> {
    match view.element.size() {
        1 => count_words::<u8, { pitch(1 << 8) }>(view, runtime),
        _ => count_words::<u16, { pitch(1 << 16) }>(view, runtime),
    }
}

fn count_words<W: Word + Into<usize>, const PITCH: usize>(
    view: &ArrayView,
    runtime: Runtime,
) -> Result<Patterns> {
    let (len, patterns) = (view.stored_len(), 1 << (8 * size_of::<W>()));
    let chunks = Chunks::new(len);
    let mut workers = (0..parallel::thread_count(len, 4 * patterns, runtime.threads))
        .map(|_| Counters::<PITCH>::new(patterns))
        .collect::<Result<Vec<_>>>()?;
    parallel::run(&mut workers, chunks.count(), |counters, index| {
        let range = chunks.range(index);
        counters.make_room(range.len());
        view.for_each_block::<W>(range, &mut |block| counters.count_words(block));
    });
    let mut totals: Vec<_> = workers.iter_mut().map(Counters::totals).collect();
    let mut seen = Vec::new();
    for bits in 0..patterns {
        let count: u64 = totals.iter_mut().filter_map(Iterator::next).sum();
        if count > 0 {
            seen.push((view.element.narrow_value(bits as u16).into(), count));
        }
    }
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

    pub fn counts(&self, binning: &Binning) -> Result<Vec<u64>> {
        let mut counts = try_filled(0, binning.buckets())?;
        for &(value, count) in &self.0 {
            if let Some(bucket) = binning.bucket_of(value) {
                counts[bucket] += count;
            }
        }
        Ok(counts)
    }
}
