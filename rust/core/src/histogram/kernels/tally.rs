//! One thread's counts, and the loops that fill them.

use fearless_simd::{Level, dispatch, prelude::*, u32x16};

use super::slots::{self, Span};
use super::{Counters, Float, GROUP, moments, pitch, table};
use crate::Result;
use crate::histogram::binning::{Binning, Method};
use crate::histogram::{Stats, default_edges};

/// With more slots than this, four copies of the counters would crowd the L1 cache.
const MOST_COPIED: usize = 2048;
/// How many groups lie between finding a slot and counting it.
const LAG: usize = 4;

enum Store {
    Copied(Counters<{ pitch(MOST_COPIED) }>),
    Single(Counters<0>),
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
            (_, buckets @ ..MOST_COPIED) => Store::Copied(Counters::new(buckets + 1)?),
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
                return dispatch!(level, simd => table::count(simd, counters.cells(), block));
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

    pub fn add_to(&mut self, counts: &mut [u64]) {
        let add = |(slot, count)| {
            if count == 0 {
                return;
            }
            let bucket = match self.binning.method {
                Method::Table => default_edges::bucket_of_slot(slot),
                _ => Some(slot),
            };
            if let Some(total) = bucket.and_then(|bucket| counts.get_mut(bucket)) {
                *total += count;
            }
        };
        match &mut self.store {
            Store::Copied(counters) => counters.totals().enumerate().for_each(add),
            Store::Single(counters) => counters.totals().enumerate().for_each(add),
        }
    }
}

fn count_binned<T: Float, const PITCH: usize>(
    level: Level,
    binning: &Binning,
    counters: &mut Counters<PITCH>,
    block: &[T],
) {
    let (span, edges) = (Span::of(binning), &binning.edges[..]);
    // The compiler turns a search into AVX2 gathers, which are slower than plain loads.
    let searches = binning.method == Method::Search;
    let level = if searches { Level::baseline() } else { level };
    macro_rules! count_by {
        (|$simd:ident, $group:ident| $slots:expr) => {
            dispatch!(level, $simd => {
                count_lagged($simd, counters, block, #[inline(always)] move |$group| $slots)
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
fn count_lagged<S: Simd, T: Float, const PITCH: usize>(
    simd: S,
    counters: &mut Counters<PITCH>,
    block: &[T],
    slots_of: impl Fn(&[T; GROUP]) -> u32x16<S>,
) {
    let mut cells = counters.cells();
    let discard = u32::try_from(cells.slots() - 1).expect("the number of bins is limited");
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
            cells.add(slot as usize, 1);
        }
    }
}
