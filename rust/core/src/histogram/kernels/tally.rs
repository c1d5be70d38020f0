//! One thread's counts, and the loops that fill them.

use fearless_simd::{Level, dispatch, prelude::*, u32x16};

use super::moments::{self, Moments};
use super::slots::{self, Span};
use super::{Counters, Float, GROUP};
use crate::Result;
use crate::histogram::binning::{Binning, Method};
use crate::histogram::{Stats, default_edges};

/// With more buckets than this, four copies of the counters would not fit in the L2 cache.
const MOST_COPIED_BUCKETS: usize = 1 << 14;
/// How many groups lie between finding a slot and counting it.
const LAG: usize = 4;

enum Store {
    Copied(Counters<4>),
    Single(Counters<1>),
}

pub(in crate::histogram) struct Tally<'a> {
    binning: &'a Binning,
    with_stats: bool,
    store: Store,
}

impl<'a> Tally<'a> {
    pub fn new(binning: &'a Binning, with_stats: bool) -> Result<Self> {
        // The slot after the last bucket takes what no bucket does.
        let store = match (binning.method, binning.buckets()) {
            (Method::Table, _) => Store::Copied(Counters::new(default_edges::SLOTS)?),
            (_, buckets @ ..=MOST_COPIED_BUCKETS) => Store::Copied(Counters::new(buckets + 1)?),
            (_, buckets) => Store::Single(Counters::new(buckets + 1)?),
        };
        Ok(Self {
            binning,
            with_stats,
            store,
        })
    }

    pub fn make_room(&mut self, values: usize) {
        match &mut self.store {
            Store::Copied(counters) => counters.make_room(values),
            Store::Single(counters) => counters.make_room(values),
        }
    }

    /// Counts a block. Returns its statistics, or empty ones if they were not asked for.
    pub fn count<T: Float>(&mut self, level: Level, block: &[T]) -> Stats {
        match &mut self.store {
            Store::Copied(counters) if self.binning.method == Method::Table => {
                return dispatch!(level, simd => count_default(simd, counters, block));
            }
            Store::Copied(counters) => count_binned(level, self.binning, counters, block),
            Store::Single(counters) => count_binned(level, self.binning, counters, block),
        }
        if self.with_stats {
            moments::stats(level, block)
        } else {
            Stats::EMPTY
        }
    }

    pub fn add_to(self, counts: &mut [u64]) {
        let add = |slot, count| {
            let bucket = match self.binning.method {
                Method::Table => default_edges::bucket_of_slot(slot),
                _ => Some(slot),
            };
            if let Some(total) = bucket.and_then(|bucket| counts.get_mut(bucket)) {
                *total += count;
            }
        };
        match &self.store {
            Store::Copied(counters) => counters.for_each(add),
            Store::Single(counters) => counters.for_each(add),
        }
    }
}

/// Table look-ups and increments occupy the scalar units while the sums occupy the vector units,
/// so one loop does both in little more than the time of either.
#[inline(always)]
fn count_default<S: Simd, T: Float>(simd: S, counters: &mut Counters<4>, block: &[T]) -> Stats {
    let mut cells = counters.cells();
    assert!(cells.len() >= default_edges::SLOTS);
    let mut moments = Moments::new(simd);
    let (groups, tail) = block.as_chunks::<GROUP>();
    for group in groups {
        moments.add(group);
        for eight in group.as_chunks::<8>().0 {
            let slots = eight.each_ref().map(T::default_slot);
            // SAFETY: a default slot is below `SLOTS`, and there are that many cells.
            unsafe { cells.count_unchecked(slots) };
        }
    }
    for value in tail {
        cells.count(value.default_slot());
    }
    moments.finish(block)
}

fn count_binned<T: Float, const COPIES: usize>(
    level: Level,
    binning: &Binning,
    counters: &mut Counters<COPIES>,
    block: &[T],
) {
    let (span, edges) = (Span::of(binning), &binning.edges[..]);
    macro_rules! count_by {
        (|$simd:ident, $group:ident| $slots:expr) => {
            dispatch!(level, $simd => {
                count_lagged($simd, counters, block, #[inline(always)] |$group| $slots)
            })
        };
    }
    match binning.method {
        Method::Histc32 => count_by!(|simd, group| span.histc32(simd, group)),
        Method::Histc64 => count_by!(|simd, group| span.histc64(simd, group)),
        Method::Linear { step } => count_by!(|simd, group| span.linear(simd, step, group)),
        Method::Search | Method::Table => {
            count_by!(|simd, group| slots::search(simd, edges, group))
        }
    }
}

/// Counts the slots of earlier groups while it finds those of the current one, so that vector
/// and scalar units work side by side.
#[inline(always)]
fn count_lagged<S: Simd, T: Float, const COPIES: usize>(
    simd: S,
    counters: &mut Counters<COPIES>,
    block: &[T],
    slots_of: impl Fn(&[T; GROUP]) -> u32x16<S>,
) {
    let mut cells = counters.cells();
    let discard = u32::try_from(cells.len() - 1).expect("the number of bins is limited");
    let mut waiting = [[discard; GROUP]; LAG];
    let (groups, tail) = block.as_chunks::<GROUP>();
    for (index, group) in groups.iter().enumerate() {
        let found = slots_of(group).min(u32x16::splat(simd, discard));
        let earlier = &mut waiting[index % LAG];
        for eight in earlier.as_chunks::<8>().0 {
            // SAFETY: every waiting slot was capped at the last cell's.
            unsafe { cells.count_unchecked(eight.map(|slot| slot as usize)) };
        }
        found.store_array(earlier);
    }
    let mut padded = [T::NAN; GROUP];
    padded[..tail.len()].copy_from_slice(tail);
    let last = slots_of(&padded).to_array();
    for &slot in waiting.as_flattened().iter().chain(&last[..tail.len()]) {
        if slot < discard {
            cells.count(slot as usize);
        }
    }
}
