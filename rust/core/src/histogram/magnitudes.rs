//! How many magnitudes stay within a few limits, such as those of the narrow float formats.

use std::array;
use std::ops::Range;

use fearless_simd::{Level, dispatch};

use super::Stats;
use super::floats::{self, Floats};
use super::parallel::{Crew, Stop, Worker};
use crate::Result;
use crate::array::ArrayView;
use crate::runtime::Runtime;

/// The largest magnitude that float16 rounds to zero: 2^-25.
const FLOAT16_UNDERFLOW: f64 = 1.0 / (1 << 25) as f64;
/// The largest magnitude that float16 does not round to infinity.
const FLOAT16_FITTING: f64 = 65520_f64.next_down();
/// For e4m3 and e5m2: the largest value over the largest that rounds to zero.
const FLOAT8_SPANS: [f64; 2] = [448.0 * (1 << 10) as f64, 57344.0 * (1 << 17) as f64];

/// The limits of [`Measured::magnitudes`](super::Measured::magnitudes), for an array with `stats`.
pub(super) fn format_limits(stats: &Stats) -> [f64; 6] {
    let [e4m3, e5m2] = FLOAT8_SPANS.map(|span| stats.largest() / span);
    let (zero, all) = (0.0, f64::INFINITY);
    [all, zero, FLOAT16_UNDERFLOW, FLOAT16_FITTING, e4m3, e5m2]
}

/// Counts up to the [`format_limits`], but for those that the statistics already answer.
pub(super) struct Magnitudes {
    stats: Stats,
    small: UpTo<4>,
    /// `None` if float16 can hold every finite value.
    fitting: Option<UpTo<1>>,
}

impl Magnitudes {
    /// For stored elements that have these statistics.
    pub fn new(stats: Stats) -> Self {
        let [_, zero, tiny, fitting, e4m3, e5m2] = format_limits(&stats);
        Self {
            stats,
            small: UpTo::new([zero, tiny, e4m3, e5m2]),
            fitting: (stats.largest() > fitting).then(|| UpTo::new([fitting])),
        }
    }

    pub fn blank(&self) -> Self {
        Self::new(self.stats)
    }

    pub fn add(&mut self, view: &ArrayView, range: Range<usize>, level: Level) {
        floats::for_each(view, range, level, &mut |block| {
            self.small.add(block, level);
            if let Some(fitting) = &mut self.fitting {
                fitting.add(block, level);
            }
        });
    }

    pub fn merge(&mut self, other: &Self) {
        self.small.merge(&other.small);
        if let (Some(fitting), Some(other)) = (&mut self.fitting, &other.fitting) {
            fitting.merge(other);
        }
    }

    pub fn counts(&self) -> [u64; 6] {
        let (stats, [zero, tiny, e4m3, e5m2]) = (self.stats, self.small.counts);
        let fitting = self.fitting.map_or(stats.num, |up_to| up_to.counts[0]);
        [stats.num + stats.inf_count, zero, tiny, fitting, e4m3, e5m2]
    }
}

/// For each limit, the number of values whose magnitude is at most that. NaN is never counted.
pub fn count_up_to<const N: usize>(
    view: &ArrayView,
    limits: [f64; N],
    runtime: Runtime,
    stop: Stop,
) -> Result<[u64; N]> {
    let crew = Crew::new(runtime, stop).sized(view.stored_len() / 4, 0);
    let mut total = UpTo::new(limits);
    let job = |up_to: &mut UpTo<N>, range| {
        floats::for_each(view, range, crew.level, &mut |block| {
            up_to.add(block, crew.level)
        });
        Ok(())
    };
    let mut parts = crew.workers(|| Ok(total))?;
    crew.run_chunks(&mut parts, view.stored_len(), job, |()| ())?;
    parts.iter().for_each(|part| total.merge(part));
    Ok(total.counts.map(|count| count * view.layout.repeat))
}

#[derive(Clone, Copy)]
struct UpTo<const N: usize> {
    limits: [f64; N],
    singles: [f32; N],
    counts: [u64; N],
}

impl<const N: usize> Worker for UpTo<N> {}

impl<const N: usize> UpTo<N> {
    fn new(limits: [f64; N]) -> Self {
        Self {
            limits,
            singles: limits.map(rounded_down),
            counts: [0; N],
        }
    }

    fn add(&mut self, block: Floats, level: Level) {
        let (limits, singles) = (self.limits, self.singles);
        let part = dispatch!(level, _simd => match block {
            Floats::F32(block) => of_block(block.iter().map(|value| value.abs()), singles),
            Floats::F64(block) => of_block(block.iter().map(|value| value.abs()), limits),
        });
        self.counts = array::from_fn(|i| self.counts[i] + u64::from(part[i]));
    }

    fn merge(&mut self, other: &Self) {
        self.counts = array::from_fn(|i| self.counts[i] + other.counts[i]);
    }
}

/// A block is short, so its counts fit the narrow lanes that the compiler vectorises this into.
#[inline(always)]
fn of_block<T: PartialOrd + Copy, const N: usize>(
    magnitudes: impl Iterator<Item = T>,
    limits: [T; N],
) -> [u32; N] {
    let mut counts = [0; N];
    for magnitude in magnitudes {
        for (count, limit) in counts.iter_mut().zip(limits) {
            *count += u32::from(magnitude <= limit);
        }
    }
    counts
}

fn rounded_down(limit: f64) -> f32 {
    let nearest = limit as f32;
    if f64::from(nearest) > limit {
        nearest.next_down()
    } else {
        nearest
    }
}
