//! What numpy's rules for the number of bins need to know: moments, and values of given ranks.

use std::ops::Range;

use fearless_simd::{dispatch, f64x8, prelude::*};

use super::extras::Extras;
use super::floats::{self, Floats};
use super::kernels::{Float, GROUP, prefetch};
use super::parallel::{Crew, Stop, Worker};
use super::{Stats, scan};
use crate::Result;
use crate::array::ArrayView;
use crate::error::{try_extend, try_grow};
use crate::runtime::Runtime;

/// The statistics of an array, with no buckets.
pub fn statistics(view: &ArrayView, runtime: Runtime, stop: Stop) -> Result<Stats> {
    let stats = scan::stats(view, &mut Extras::default(), Crew::new(runtime, stop))?;
    Ok(stats.repeated(view.layout.repeat))
}

/// The sums of the first three powers of each finite value's distance from `centre`.
pub fn power_sums(view: &ArrayView, centre: f64, runtime: Runtime, stop: Stop) -> Result<[f64; 3]> {
    let crew = Crew::new(runtime, stop).sized(view.stored_len() / 2, 0);
    let mut total = [0.0; 3];
    let add = |total: &mut [f64; 3], part: [f64; 3]| *total = [0, 1, 2].map(|k| total[k] + part[k]);
    let job = |(): &mut (), range| {
        let mut sums = [0.0; 3];
        floats::for_each(view, range, crew.level, &mut |block| {
            let part = dispatch!(crew.level, simd => match block {
                Floats::F32(block) => powers(simd, block, centre),
                Floats::F64(block) => powers(simd, block, centre),
            });
            add(&mut sums, part);
        });
        Ok(sums)
    };
    let workers = &mut crew.workers(|| Ok(()))?;
    crew.run_chunks(workers, view.stored_len(), job, |part| {
        add(&mut total, part)
    })?;
    Ok(total.map(|sum| sum * view.layout.repeat as f64))
}

#[inline(always)]
fn powers<S: Simd, T: Float>(simd: S, block: &[T], centre: f64) -> [f64; 3] {
    let zero = f64x8::splat(simd, 0.0);
    let mut sums = [zero; 3];
    for_each_group(
        block,
        #[inline(always)]
        |_, group| {
            for values in T::widen(simd, group) {
                let distance = values
                    .abs()
                    .simd_lt(f64::INFINITY)
                    .select(values - centre, zero);
                let square = distance * distance;
                sums = [
                    sums[0] + distance,
                    sums[1] + square,
                    square.mul_add(distance, sums[2]),
                ];
            }
        },
    );
    [
        sums[0].reduce_sum(),
        sums[1].reduce_sum(),
        sums[2].reduce_sum(),
    ]
}

/// The values of an array that lie in a range.
#[derive(Debug)]
pub struct Selection {
    /// The smallest of them; infinity if there is none.
    pub min: f64,
    /// The largest; minus infinity if there is none.
    pub max: f64,
    /// All of them in no order, or none if they are more than were asked for.
    pub values: Vec<f64>,
    count: usize,
}

/// The values from `low` to `high`, both included. Lists them if there are at most `most`.
pub fn select(
    view: &ArrayView,
    (low, high): (f64, f64),
    most: usize,
    runtime: Runtime,
    stop: Stop,
) -> Result<Selection> {
    let crew = Crew::new(runtime, stop).sized(view.stored_len() / 2, 0);
    let repeat = view.layout.repeat;
    let most_stored = (most as u64 / repeat) as usize;
    let (min, max) = (f64::INFINITY, f64::NEG_INFINITY);
    let empty = || Selection {
        min,
        max,
        values: Vec::new(),
        count: 0,
    };
    let job = |found: &mut Selection, range: Range<usize>| {
        let room = range.len().min(most_stored - found.values.len());
        try_grow(&mut found.values, room)?;
        floats::for_each(view, range, crew.level, &mut |block| {
            dispatch!(crew.level, simd => match block {
                Floats::F32(block) => found.take(simd, block, (low, high), most_stored),
                Floats::F64(block) => found.take(simd, block, (low, high), most_stored),
            });
        });
        Ok(())
    };
    let mut parts = crew.workers(|| Ok(empty()))?;
    crew.run_chunks(&mut parts, view.stored_len(), job, |()| ())?;

    let mut all = Selection {
        count: parts.iter().map(|part| part.count).sum(),
        ..empty()
    };
    for part in parts {
        (all.min, all.max) = (all.min.min(part.min), all.max.max(part.max));
        if all.count <= most_stored && part.count > 0 {
            (0..repeat).try_for_each(|_| try_extend(&mut all.values, &part.values))?;
        }
    }
    Ok(all)
}

impl Worker for Selection {}

impl Selection {
    #[inline(always)]
    fn take<S: Simd, T: Float>(
        &mut self,
        simd: S,
        block: &[T],
        (low, high): (f64, f64),
        most: usize,
    ) {
        let (mut min, mut max) = (self.min, self.max);
        // A loop over the bits of a few groups is mispredicted less often than one for each group.
        for run in block.chunks(u64::BITS as usize) {
            let mut inside = 0;
            for_each_group(
                run,
                #[inline(always)]
                |i, group| {
                    for (half, values) in T::widen(simd, group).into_iter().enumerate() {
                        let bits = (values.simd_ge(low) & values.simd_le(high)).to_bitmask();
                        inside |= bits << (i * GROUP + half * GROUP / 2);
                    }
                },
            );
            self.count += inside.count_ones() as usize;
            while inside != 0 {
                let value: f64 = run[inside.trailing_zeros() as usize].into();
                min = if value < min { value } else { min };
                max = if value > max { value } else { max };
                if self.values.len() < most {
                    self.values.push(value);
                }
                inside &= inside - 1;
            }
        }
        (self.min, self.max) = (min, max);
    }
}

/// The last group is filled up with NaN.
#[inline(always)]
fn for_each_group<T: Float>(block: &[T], mut visit: impl FnMut(usize, &[T; GROUP])) {
    let (groups, tail) = block.as_chunks();
    for (i, group) in groups.iter().enumerate() {
        prefetch(group);
        visit(i, group);
    }
    if !tail.is_empty() {
        let mut padded = [T::NAN; GROUP];
        padded[..tail.len()].copy_from_slice(tail);
        visit(groups.len(), &padded);
    }
}
