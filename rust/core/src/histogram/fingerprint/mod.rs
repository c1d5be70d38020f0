//! A checksum and a sketch, which tell whether two arrays are identical and how far apart they are.
//!
//! Both are sums over the elements, keyed by each one's position in row-major order. So the parts
//! of threads and of shards add up. The docs define them, as a stored format.

mod kernel;
mod keys;

use std::ops::{Range, RangeInclusive};

use fearless_simd::{Level, dispatch};

use super::floats::{self, Floats};
use super::parallel::{Crew, Worker};
use crate::Result;
use crate::array::{ArrayView, Element, Word};
use crate::error::try_filled;
use kernel::NarrowSums;
pub use keys::SKETCH_LENGTH;
use keys::{GROUP, Place, TABLES};

/// At most so many values are summed in float32, which rounds a sketch by about 1e-7 of its norm.
const STRETCH: usize = 64 * GROUP;
/// Bounds the memory that keeps track of the jobs.
const MOST_JOBS: usize = 1 << 14;
/// With such a sum of squares, float32 has neither overflowed nor lost a square that matters.
const MODERATE: RangeInclusive<f64> = 1e-26..=1e37;

/// The fingerprint of an array, or of a part of one. The fields of the parts add up.
#[derive(Clone, Debug, PartialEq)]
pub struct Fingerprint {
    /// Of the elements' bits. It wraps round.
    pub checksum: u64,
    /// The distance between two sketches estimates that between their arrays' finite values.
    pub sketch: [f64; SKETCH_LENGTH],
    /// The sum of the squares of the finite values.
    pub squares: f64,
    /// How many values are NaN or infinite.
    pub not_finite: u64,
}

/// A pass for nothing but the fingerprint. The view's first element is at `start` in a whole.
pub(super) fn alone(view: &ArrayView, start: u64, crew: Crew) -> Result<Fingerprint> {
    let view = view.row_major()?;
    let len = view.stored_len();
    let crew = crew.sized(len / 2, 0);
    let mut workers = crew.workers(|| Sums::new(start))?;
    // The usual chunks are shorter than a stretch, whose end takes time.
    let size = len
        .div_ceil(MOST_JOBS)
        .next_multiple_of(STRETCH)
        .max(STRETCH);
    let job = |sums: &mut Sums, index: usize| {
        sums.add(&view, index * size..len.min((index + 1) * size), crew.level);
        Ok(())
    };
    crew.run(&mut workers, len.div_ceil(size), job, |()| ())?;
    let mut total = workers.pop().expect("at least one worker");
    workers.iter().for_each(|other| total.merge(other));
    Ok(total.finish(crew.level))
}

/// A fingerprint in the making. Its views must walk in row-major order.
pub(super) struct Sums {
    /// The position of the view's first element in the whole array.
    start: u64,
    checksum: u64,
    buckets: Vec<f64>,
    squares: f64,
    not_finite: u64,
}

impl Worker for Sums {}

impl Sums {
    pub fn new(start: u64) -> Result<Self> {
        Ok(Self {
            start,
            checksum: 0,
            buckets: try_filled(0.0, GROUP)?,
            squares: 0.0,
            not_finite: 0,
        })
    }

    pub fn blank(&self) -> Result<Self> {
        Self::new(self.start)
    }

    pub fn add(&mut self, view: &ArrayView, range: Range<usize>, level: Level) {
        for first in range.clone().step_by(STRETCH) {
            self.add_stretch(view, first..range.end.min(first + STRETCH), level);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.checksum = self.checksum.wrapping_add(other.checksum);
        for (bucket, other) in self.buckets.iter_mut().zip(&other.buckets) {
            *bucket += other;
        }
        self.squares += other.squares;
        self.not_finite += other.not_finite;
    }

    /// Every bucket goes into every number of the sketch, so no two errors can hide each other here.
    pub fn finish(mut self, level: Level) -> Fingerprint {
        dispatch!(level, _simd => hadamard_transform(&mut self.buckets));
        let scale = (SKETCH_LENGTH as f64).sqrt();
        Fingerprint {
            checksum: self.checksum,
            sketch: std::array::from_fn(|index| self.buckets[keys::hadamard_row(index)] / scale),
            squares: self.squares,
            not_finite: self.not_finite,
        }
    }

    #[inline(never)]
    fn add_stretch(&mut self, view: &ArrayView, range: Range<usize>, level: Level) {
        let start = self.start.wrapping_add(range.start as u64);
        let (mut narrow, mut position) = (NarrowSums::ZERO, start);
        let is_single = floats::are_single(view.element);
        if is_single {
            floats::for_each(view, range.clone(), level, &mut |block| {
                if let Floats::F32(block) = block {
                    narrow.add(level, position, block);
                }
                position = position.wrapping_add(block.len() as u64);
            });
        }
        let checksum = match (view.element, view.element.size()) {
            (Element::F32 | Element::Bf16, _) => narrow.checksum,
            (_, 1) => checksum::<u8>(view, range.clone(), start, level),
            (_, 2) => checksum::<u16>(view, range.clone(), start, level),
            (_, 4) => checksum::<u32>(view, range.clone(), start, level),
            _ => checksum::<u64>(view, range.clone(), start, level),
        };
        self.checksum = self.checksum.wrapping_add(checksum);

        let is_zero = narrow.squares == 0.0 && narrow.checksum == 0;
        if is_single && (is_zero || MODERATE.contains(&narrow.squares)) {
            self.squares += narrow.squares;
            let (first, wrapped) = narrow.buckets.split_at(GROUP);
            dispatch!(level, _simd => {
                for ((bucket, first), wrapped) in self.buckets.iter_mut().zip(first).zip(wrapped) {
                    *bucket += f64::from(first + wrapped);
                }
            });
            return;
        }
        position = start;
        floats::for_each(view, range, level, &mut |block| {
            dispatch!(level, _simd => match block {
                Floats::F32(block) => self.add_in_float64(position, block),
                Floats::F64(block) => self.add_in_float64(position, block),
            });
            position = position.wrapping_add(block.len() as u64);
        });
    }

    /// The slower way, for any values. It leaves the checksum alone.
    #[inline(always)]
    fn add_in_float64<T: Copy + Into<f64>>(&mut self, position: u64, block: &[T]) {
        let (mut squares, mut not_finite) = (0.0, 0);
        for (place, run) in Place::of_runs(position, block) {
            for (i, (&value, &sign)) in run.iter().zip(place.signs).enumerate() {
                let value: f64 = value.into();
                if value.is_finite() {
                    self.buckets[(place.bucket + i) % GROUP] += value * f64::from(sign);
                    squares += value * value;
                } else {
                    not_finite += 1;
                }
            }
        }
        self.squares += squares;
        self.not_finite += not_finite;
    }
}

/// Narrow elements fill a 32-bit word from the top, as a bfloat16 does. Wide ones are two words.
fn checksum<W: Word + Into<u64>>(
    view: &ArrayView,
    range: Range<usize>,
    mut position: u64,
    level: Level,
) -> u64 {
    let (mut total, padding) = (0_u64, 32_usize.saturating_sub(8 * size_of::<W>()));
    view.for_each_block::<W>(range, &mut |block| {
        dispatch!(level, _simd => for (place, run) in Place::of_runs(position, block) {
            let keys = TABLES.keys[place.offset..].iter().zip(&TABLES.keys[GROUP + place.offset..]);
            let products = run.iter().zip(keys).map(|(&word, (&low_key, &high_key))| {
                let bits: u64 = word.into() << padding;
                let low = u64::from(bits as u32) * u64::from(low_key);
                low.wrapping_add((bits >> 32) * u64::from(high_key))
            });
            total = total.wrapping_add(products.fold(0, u64::wrapping_add).wrapping_mul(place.key));
        });
        position = position.wrapping_add(block.len() as u64);
    });
    total
}

/// Multiplies by the matrix whose entry is -1 where row and column share an odd number of bits.
#[inline(always)]
fn hadamard_transform(values: &mut [f64]) {
    // The two shortest strides are written out, since their loops would not fill a vector.
    for four in values.as_chunks_mut().0 {
        let [a, b, c, d] = *four;
        let [a, b, c, d] = [a + b, a - b, c + d, c - d];
        *four = [a + c, b + d, a - c, b - d];
    }
    let fours = values.as_chunks_mut::<4>().0;
    for stride in (0..fours.len().ilog2()).map(|power| 1 << power) {
        for both in fours.chunks_exact_mut(2 * stride) {
            let (left, right) = both.split_at_mut(stride);
            for (left, right) in left.iter_mut().zip(right) {
                let (a, b) = (*left, *right);
                *left = std::array::from_fn(|i| a[i] + b[i]);
                *right = std::array::from_fn(|i| a[i] - b[i]);
            }
        }
    }
}
