//! The loop that counts default buckets in pairs, and what it asks of an instruction set.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

use fearless_simd::{Level, Simd};

use super::{STEP, Square, Window};
use crate::array::LONG_BLOCK;
use crate::histogram::Stats;
use crate::histogram::default_edges::{slot_of_f32, slot_of_position};
use crate::histogram::kernels::counters::Cells;
use crate::histogram::kernels::moments::Moments;
use crate::histogram::kernels::{GROUP, Stored, prefetch};

/// A value's code is twice its bucket, counted from the window's first, plus its sign bit.
pub(super) const CODES: usize = 240;
/// Codes from here on mean "skipped". There is one for each pair of a step, so that zeros do not
/// queue on one counter.
pub(super) const FIRST_SKIP: usize = CODES - GROUP;

/// One step's values as pairs of codes.
#[derive(Debug, PartialEq)]
pub(super) struct Coded {
    /// For each two neighbours, the first one's code times [`CODES`] plus the second one's.
    pub indices: [u16; GROUP],
    /// A bit for each value that is skipped and is not zero.
    pub doubts: u32,
}

/// Estimates buckets within one window. A value is skipped if it is outside the window, or so near
/// an edge that the estimate's error could matter. `proof.rs` checks the codes of all others.
pub(super) trait Estimate {
    fn code(&self, values: [[f32; GROUP]; 2]) -> Coded;
}

impl Window {
    /// Moves this window's counts to their slots. Skipped values that were not doubtful are zeros.
    pub(in crate::histogram::kernels) fn settle<const PITCH: usize>(
        self,
        level: Level,
        square: &mut Square,
        doubts: usize,
        mut cells: Cells<PITCH>,
    ) {
        let mut skipped = 0;
        square.take_counts(level, &mut |code, count| match code {
            ..FIRST_SKIP => cells.add(
                slot_of_position(self.first() + code / 2, code % 2 == 1),
                count,
            ),
            _ => skipped += count,
        });
        cells.add(slot_of_f32(0), skipped.saturating_sub(doubts as u32));
    }
}

#[inline(always)]
pub(super) fn count<S: Simd, V: Stored<Float = f32>, const PITCH: usize>(
    simd: S,
    estimate: impl Estimate,
    square: &mut Square,
    mut cells: Cells<PITCH>,
    block: &[V],
) -> (Stats, usize) {
    const STEPS: usize = LONG_BLOCK / STEP;
    let mut moments = Moments::new(simd);
    let (steps, tail) = block.as_chunks::<STEP>();
    assert!(steps.len() <= STEPS);
    // The steps that have doubts, with their bits.
    let (mut queue, mut end) = ([(0_u32, 0_u32); STEPS], 0);
    square.count(
        steps,
        #[inline(always)]
        |i, step| {
            prefetch(step);
            let groups = step.as_chunks().0;
            let values = [V::floats(simd, &groups[0]), V::floats(simd, &groups[1])];
            moments.add(&values[0]);
            moments.add(&values[1]);
            let coded = estimate.code(values);
            queue[end % STEPS] = (i as u32, coded.doubts);
            end += usize::from(coded.doubts != 0);
            coded.indices
        },
    );
    if let Some(group) = tail.first_chunk() {
        moments.add(&V::floats(simd, group));
    }
    let mut exactly = |value: V| cells.add(slot_of_f32(value.float().to_bits()), 1);
    tail.iter().copied().for_each(&mut exactly);

    // A step with several doubts queues again. A loop over its bits would be mispredicted often.
    let mut next = 0;
    while next < end {
        let (i, bits) = queue[next % STEPS];
        exactly(steps[i as usize][bits.trailing_zeros() as usize % STEP]);
        next += 1;
        let others = bits & (bits - 1);
        queue[end % STEPS] = (i, others);
        end += usize::from(others != 0);
    }
    (moments.finish(block), end)
}
