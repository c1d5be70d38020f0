//! The loops that count default buckets singly.

use fearless_simd::prelude::*;

use super::counters::Cells;
use super::moments::Moments;
use super::{Float, GROUP, Half, prefetch_at};
use crate::array::BLOCK;
use crate::histogram::Stats;
use crate::histogram::default_edges::SLOTS;

/// These loops are slower than the others, and need not look as far ahead.
const BYTES_AHEAD: usize = 2048;

/// Counts a block and returns its statistics.
#[inline(always)]
pub(super) fn count<S: Simd, T: Float, const PITCH: usize>(
    simd: S,
    cells: Cells<PITCH>,
    block: &[T],
) -> Stats {
    assert!(cells.slots() >= SLOTS);
    let mut counter = Counter(cells);
    let mut moments = Moments::new(simd);
    let (groups, tail) = block.as_chunks::<GROUP>();
    if has_many_zeros(simd, groups) {
        let mut others = [T::NAN; BLOCK];
        // Only AVX-512 and the tests' model of it have longer blocks. The loop over their parts
        // would slow the others.
        if size_of::<T::Native<S>>() < 64 && !cfg!(test) {
            counter.skipping_zeros(simd, groups, &mut moments, &mut others);
        } else {
            for groups in groups.chunks(BLOCK / GROUP) {
                counter.skipping_zeros(simd, groups, &mut moments, &mut others);
            }
        }
    } else {
        // Look-ups and increments occupy the scalar units and the sums the vector units, so one
        // loop does both in little more than the time of either.
        for group in groups {
            prefetch_at(group, BYTES_AHEAD);
            moments.add(group);
            counter.all(group);
        }
    }
    counter.all(tail);
    moments.finish(block)
}

/// Counts each 16-bit float in the slot of its own bits, and returns the block's statistics.
#[inline(always)]
pub(super) fn count_patterns<S: Simd, H: Half, const PITCH: usize>(
    simd: S,
    mut cells: Cells<PITCH>,
    block: &[H],
) -> Stats {
    assert!(cells.slots() > u16::MAX.into());
    let mut moments = Moments::new(simd);
    let (groups, tail) = block.as_chunks::<GROUP>();
    for group in groups {
        prefetch_at(group, BYTES_AHEAD);
        moments.add(&H::floats(simd, group));
        for eight in group.as_chunks::<8>().0 {
            // SAFETY: there is a slot for every pattern, as asserted above.
            unsafe { cells.count_unchecked(eight.each_ref().map(H::pattern)) };
        }
    }
    tail.iter().for_each(|value| cells.add(value.pattern(), 1));
    moments.finish(block)
}

/// Whether squeezing out the zeros, as after a ReLU, saves more than it costs. Judged from a
/// sample: the result is the same either way.
#[inline(always)]
fn has_many_zeros<S: Simd, T: Float>(_simd: S, groups: &[[T; GROUP]]) -> bool {
    const SAMPLE: usize = 4;
    // Narrower vectors squeeze too few values at a time.
    let wide = T::Native::<S>::LEN >= 8;
    let sample = groups.get(..SAMPLE).unwrap_or_default().as_flattened();
    wide && sample.iter().filter(|&&value| value == T::ZERO).count() > SAMPLE * GROUP / 3
}

/// Cells that are known to have every default slot.
struct Counter<'a, const PITCH: usize>(Cells<'a, PITCH>);

impl<const PITCH: usize> Counter<'_, PITCH> {
    #[inline(always)]
    fn all<T: Float>(&mut self, values: &[T]) {
        let (eights, rest) = values.as_chunks::<8>();
        for eight in eights {
            let slots = eight.each_ref().map(T::default_slot);
            // SAFETY: a default slot is below `SLOTS`, and there are that many.
            unsafe { self.0.count_unchecked(slots) };
        }
        rest.iter().for_each(|value| self.repeated(value, 1));
    }

    /// Gathers the values that are not zero in `others`, and counts them from there.
    #[inline(always)]
    fn skipping_zeros<S: Simd, T: Float>(
        &mut self,
        simd: S,
        groups: &[[T; GROUP]],
        moments: &mut Moments<S, T>,
        others: &mut [T; BLOCK],
    ) {
        let (mut len, mut counted) = (0, 0);
        for group in groups {
            prefetch_at(group, BYTES_AHEAD);
            moments.add(group);
            for lanes in group.chunks_exact(T::Native::<S>::LEN) {
                let values = T::Native::<S>::from_slice(simd, lanes);
                let kept = !values.simd_eq(T::Native::<S>::splat(simd, T::ZERO));
                values
                    .compress(kept)
                    .store_slice(&mut others[len..][..lanes.len()]);
                len += kept.to_bitmask().count_ones() as usize;
            }
            // Well behind the stores, so that the loads need not wait for them.
            if counted + 4 * GROUP <= len {
                self.all(&others[counted..][..8]);
                counted += 8;
            }
        }
        self.all(&others[counted..len]);
        self.repeated(&T::ZERO, groups.len() * GROUP - len);
    }

    #[inline(always)]
    fn repeated<T: Float>(&mut self, value: &T, times: usize) {
        self.0.add(value.default_slot(), times as u32);
    }
}
