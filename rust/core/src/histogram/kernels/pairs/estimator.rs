//! Chooses the estimate for an instruction set.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

use fearless_simd::{Level, Simd};

use super::estimate::{CODES, count};
use super::{Square, Window};
use crate::histogram::Stats;
use crate::histogram::kernels::Stored;
use crate::histogram::kernels::counters::Cells;

/// The instruction sets that have an [`Estimate`](super::estimate::Estimate).
#[derive(Clone, Copy)]
pub enum Estimator {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    /// Lets the tests run this loop on any x86-64 CPU.
    #[cfg(all(test, target_arch = "x86_64"))]
    Model(Level),
}

impl Estimator {
    pub fn of(level: Level) -> Option<Self> {
        match level {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512(simd) => Some(Self::Avx512(simd)),
            #[cfg(all(test, target_arch = "x86_64"))]
            Level::Avx2(_) => Some(Self::Model(level)),
            _ => None,
        }
    }

    pub fn square(self) -> Option<Square> {
        Square::new(CODES, CODES)
    }

    /// Counts a block: in `square`, but for the doubtful values and the tail, which go to `cells`.
    /// Returns the block's statistics and how many values were doubtful.
    pub(in crate::histogram::kernels) fn count<V: Stored<Float = f32>, const PITCH: usize>(
        self,
        window: Window,
        square: &mut Square,
        cells: Cells<PITCH>,
        block: &[V],
    ) -> (Stats, usize) {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => simd.vectorize(
                #[inline(always)]
                || {
                    count(
                        simd,
                        super::avx512::Tables::new(simd, window),
                        square,
                        cells,
                        block,
                    )
                },
            ),
            #[cfg(all(test, target_arch = "x86_64"))]
            Self::Model(level) => fearless_simd::dispatch!(level, simd => {
                count(simd, super::model::Model(window), square, cells, block)
            }),
        }
    }
}
