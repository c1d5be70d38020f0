//! One thread's counts for any edges but the default ones, and the loops that fill them.

use fearless_simd::{Level, dispatch, prelude::*, u16x16, u16x32, u32x16};

use super::counters::Cells;
use super::pairs::{BLOCKS_PER_SAMPLE, SAMPLE, STEP, Square};
use super::slots::Span;
use super::{Counters, Float, GROUP, Search, prefetch, sample};
use crate::Result;
use crate::histogram::binning::{Binning, Method};
use crate::histogram::counts::Parts;
use crate::histogram::parallel::Worker;

/// How many groups lie between finding a slot and counting it.
const LAG: usize = 4;
/// The table of pairs pays off from this many values for each of its counters, if it has to be
/// fetched into the cache as well as added up.
const VALUES_PER_COUNTER: usize = 6;
/// This many values at the start of a block have been prefetched.
const PREFETCHED: usize = 512;
/// This many neighbouring slots, the busiest, have a row of pairs for each lane. Otherwise values
/// that crowd round zero, as gradients do, would queue on a few counters.
const BUSY: usize = 4;

pub(in crate::histogram) struct BinnedTally<'a, const PITCH: usize> {
    level: Level,
    binning: &'a Binning,
    search: Option<&'a Search>,
    /// The slot after the last bucket takes what no bucket does. A search adds one before the first.
    counters: Counters<PITCH>,
    square: Option<Square>,
    /// The first of the [`BUSY`] slots.
    busy: usize,
    blocks_until_sample: usize,
}

impl<'a, const PITCH: usize> BinnedTally<'a, PITCH> {
    /// For about `values` values. Without `search`, the binning's method must compute buckets.
    pub fn new(
        level: Level,
        binning: &'a Binning,
        search: Option<&'a Search>,
        values: usize,
    ) -> Result<Self> {
        let slots = binning.buckets() + 1 + usize::from(search.is_some());
        let columns = slots.next_multiple_of(GROUP);
        let rows = columns + GROUP * BUSY;
        let pairs_pay = values / VALUES_PER_COUNTER / rows >= columns.max(64)
            && search.is_none()
            && has_wide_vectors(level);
        Ok(Self {
            level,
            binning,
            search,
            counters: Counters::new(slots)?,
            square: pairs_pay.then(|| Square::new(rows, columns)).flatten(),
            busy: 0,
            blocks_until_sample: 0,
        })
    }

    pub fn make_room(&mut self, values: usize) -> Result<()> {
        self.counters.make_room(values)
    }

    pub fn count<T: Float>(&mut self, block: &[T]) {
        if let Some(search) = self.search {
            return search.count(self.level, self.counters.cells(), block);
        }
        let in_pairs = self.square.is_some() && self.suits_pairs(block);
        let (span, cells) = (Span::of(self.binning), self.counters.cells());
        let (square, busy) = (self.square.as_mut().filter(|_| in_pairs), self.busy);
        macro_rules! count_by {
            (|$simd:ident, $group:ident| $slots:expr) => {
                match square {
                    Some(square) => dispatch!(self.level, $simd => {
                        count_pairs($simd, square, busy, cells, block, #[inline(always)] move |$group| $slots)
                    }),
                    None => dispatch!(self.level, $simd => {
                        count_singly($simd, cells, block, #[inline(always)] move |$group| $slots)
                    }),
                }
            };
        }
        match self.binning.method {
            Method::Histc32 => count_by!(|simd, group| span.histc32(simd, group)),
            Method::Histc64 => count_by!(|simd, group| span.histc64(simd, group)),
            Method::Linear { step } => count_by!(|simd, group| span.linear(simd, step, group)),
            Method::Search | Method::Table => unreachable!("these methods compute no bucket"),
        }
    }

    /// Follows the busy slots, and says whether this block is best counted in pairs.
    fn suits_pairs<T: Float>(&mut self, block: &[T]) -> bool {
        let ((low, high), buckets) = (self.binning.range(), self.binning.buckets());
        let scale = buckets as f64 / (high - low);
        let rough_slot = |value: T| match value.into() {
            value if low <= value && value <= high => (((value - low) * scale) as u8).into(),
            _ => buckets,
        };
        if self.blocks_until_sample == 0 {
            let mut of_slot = [0_u8; 256 + BUSY];
            sample(block)
                .into_iter()
                .for_each(|value| of_slot[rough_slot(value)] += 1);
            let among = |first: &usize| usize::from(of_slot[*first..][..BUSY].iter().sum::<u8>());
            let busiest = (0..=buckets).max_by_key(among).unwrap_or(0);
            let has_moved = among(&busiest) > among(&self.busy) + SAMPLE / 4;
            let square = self.square.as_ref().expect("a table of pairs");
            // Sorted data moves on at every sample, and is left to single counts.
            if square.is_full() || square.is_clear() || has_moved && among(&busiest) < SAMPLE {
                self.settle();
                self.busy = busiest.saturating_sub(usize::from(of_slot[busiest + BUSY - 1] == 0));
            }
            self.blocks_until_sample = BLOCKS_PER_SAMPLE;
        }
        self.blocks_until_sample -= 1;
        let last = block.len().min(PREFETCHED) - 1;
        let slots = [0, last / 2, last].map(|i| rough_slot(block[i]));
        slots != [slots[0]; 3] || (self.busy..self.busy + BUSY).contains(&slots[0])
    }

    /// Moves the counts of pairs to the counters.
    fn settle(&mut self) {
        if let Some(square) = &mut self.square {
            let (columns, mut cells) = (square.columns(), self.counters.cells());
            square.take_counts(
                self.level,
                &mut |code, count| match code.checked_sub(columns) {
                    Some(spread) => cells.add(self.busy + spread % BUSY, count),
                    None => cells.add(code, count),
                },
            );
        }
    }
}

impl<const PITCH: usize> Worker for BinnedTally<'_, PITCH> {
    fn wind_up(&mut self) {
        self.settle();
        self.counters.wind_up();
    }
}

impl<const PITCH: usize> Parts for BinnedTally<'_, PITCH> {
    fn for_each_used(&mut self, mut visit: impl FnMut(usize, u64)) {
        self.settle();
        self.counters.for_each_used(|slot, count| {
            let bucket = slot.wrapping_sub(self.search.is_some().into());
            if bucket < self.binning.buckets() {
                visit(bucket, count);
            }
        });
    }
}

/// With narrower vectors, finding the slots takes longer than counting them singly.
fn has_wide_vectors(level: Level) -> bool {
    fn lanes<S: Simd>(_: S) -> usize {
        S::f32s::LEN
    }
    dispatch!(level, simd => lanes(simd)) >= 8
}

#[inline(always)]
fn count_pairs<S: Simd, T: Float, const PITCH: usize>(
    simd: S,
    square: &mut Square,
    busy: usize,
    cells: Cells<PITCH>,
    block: &[T],
    slots_of: impl Fn(&[T; GROUP]) -> u32x16<S>,
) {
    let (steps, tail) = block.as_chunks::<STEP>();
    let (width, discard) = (square.columns() as u16, (cells.slots() - 1) as u16);
    let lane_rows = u16x16::from_fn(simd, |lane| width + (lane * BUSY) as u16);
    square.count(
        steps,
        #[inline(always)]
        |_, step| {
            prefetch(step);
            let groups = step.as_chunks().0;
            let (rows, columns) = (slots_of(&groups[0]), slots_of(&groups[1]));
            // Both slots of a lane as 16-bit numbers, which multiply faster.
            let both: u16x32<S> = (rows | columns << 16).bitcast();
            let (rows, columns) = both.min(discard).split();
            let past_busy = rows - busy as u16;
            let rows = past_busy
                .simd_lt(BUSY as u16)
                .select(lane_rows + past_busy, rows);
            (rows * width + columns).to_array()
        },
    );
    if !tail.is_empty() {
        count_singly(simd, cells, tail, slots_of);
    }
}

/// Counts the slots of earlier groups while it finds those of the current one, so that vector
/// and scalar units work side by side.
#[inline(always)]
fn count_singly<S: Simd, T: Float, const PITCH: usize>(
    simd: S,
    mut cells: Cells<PITCH>,
    block: &[T],
    slots_of: impl Fn(&[T; GROUP]) -> u32x16<S>,
) {
    let discard = u32::try_from(cells.slots() - 1).expect("the number of bins is limited");
    let mut waiting = [[discard; GROUP]; LAG];
    let (groups, tail) = block.as_chunks::<GROUP>();
    for (index, group) in groups.iter().enumerate() {
        prefetch(group);
        let found = slots_of(group).min(u32x16::splat(simd, discard));
        let earlier = &mut waiting[index % LAG];
        if index >= LAG {
            for eight in earlier.as_chunks::<8>().0 {
                // SAFETY: every waiting slot was capped at the last cell's.
                unsafe { cells.count_unchecked(eight.map(|slot| slot as usize)) };
            }
        }
        found.store_array(earlier);
    }
    for eight in waiting[..groups.len().min(LAG)]
        .as_flattened()
        .as_chunks::<8>()
        .0
    {
        // SAFETY: as above.
        unsafe { cells.count_unchecked(eight.map(|slot| slot as usize)) };
    }
    if !tail.is_empty() {
        let mut padded = [T::NAN; GROUP];
        padded[..tail.len()].copy_from_slice(tail);
        for &slot in &slots_of(&padded).to_array()[..tail.len()] {
            cells.add(slot.min(discard) as usize, 1);
        }
    }
}
