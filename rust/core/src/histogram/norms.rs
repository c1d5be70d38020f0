//! The size of an array, and the distance between two.

use fearless_simd::{Level, dispatch, f32x16, f64x8, prelude::*};

use super::batch;
use super::floats::{self, Floats};
use super::kernels::{self, Float, GROUP, prefetch};
use super::parallel::{Crew, Stop};
use crate::array::{self, ArrayView, BLOCK, Element};
use crate::error::try_with_capacity;
use crate::runtime::Runtime;
use crate::{Error, Result};

/// The largest magnitude and the sum of squares, to float32's precision. A NaN or an infinity
/// takes the place of both.
#[derive(Clone, Copy, Debug, Default)]
pub struct Size {
    /// The largest magnitude.
    pub largest: f64,
    /// The sum of the squares.
    pub squares: f64,
    /// The number of values.
    pub count: u64,
}

impl Size {
    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.squares += other.squares;
        self.largest = match self.squares {
            squares if squares.is_nan() => f64::NAN,
            _ => self.largest.max(other.largest),
        };
    }
}

/// The size of an array, in about half the time of its statistics.
pub fn size(view: &ArrayView, runtime: Runtime, stop: Stop) -> Result<Size> {
    size_of_one(view, Crew::new(runtime, stop))
}

/// The same results as [`size`] for each array, sooner.
pub fn sizes(views: &[ArrayView], runtime: Runtime, stop: Stop) -> Result<Vec<Size>> {
    let crew = Crew::new(runtime, stop);
    let mut sizes = try_with_capacity(views.len())?;
    for size in batch::run(views, crew, ArrayView::stored_len, size_of_one)? {
        sizes.push(size?);
    }
    Ok(sizes)
}

fn size_of_one(view: &ArrayView, crew: Crew) -> Result<Size> {
    let crew = crew.sized(view.stored_len() / 4, 0);
    let job = |(): &mut (), range| {
        let mut size = Size::default();
        floats::for_each(view, range, crew.level, &mut |block| {
            size.merge(size_of_block(block, crew.level));
        });
        Ok(size)
    };
    let (mut total, workers) = (Size::default(), &mut crew.workers(|| Ok(()))?);
    crew.run_chunks(workers, view.stored_len(), job, |part| total.merge(part))?;
    total.squares *= view.layout.repeat as f64;
    total.count *= view.layout.repeat;
    Ok(total)
}

fn size_of_block(block: Floats, level: Level) -> Size {
    let stats = match block {
        Floats::F32(block) => match dispatch!(level, simd => quick_size(simd, block)) {
            Some(size) => return size,
            None => kernels::stats(level, block),
        },
        Floats::F64(block) => kernels::stats(level, block),
    };
    let (largest, squares) = match (stats.nan_count, stats.inf_count) {
        (0, 0) => (stats.largest(), stats.sum_squares),
        (0, _) => (f64::INFINITY, f64::INFINITY),
        _ => (f64::NAN, f64::NAN),
    };
    Size {
        largest,
        squares,
        count: block.len() as u64,
    }
}

/// None if the squares are beyond what float32 holds well.
#[inline(always)]
fn quick_size<S: Simd>(simd: S, block: &[f32]) -> Option<Size> {
    let zero = f32x16::splat(simd, 0.0);
    let (mut largest, mut squares) = ([zero; 2], [zero; 2]);
    let mut add = {
        #[inline(always)]
        |step: &[f32; 2 * GROUP]| {
            for (half, values) in step.chunks_exact(GROUP).enumerate() {
                let values = f32x16::from_slice(simd, values);
                largest[half] = largest[half].max(values.abs());
                squares[half] = values.mul_add(values, squares[half]);
            }
        }
    };
    let (steps, tail) = block.as_chunks();
    for step in steps {
        prefetch(step);
        add(step);
    }
    if !tail.is_empty() {
        add(&padded(tail));
    }
    let squares = (squares[0] + squares[1]).reduce_sum();
    let largest = largest[0].max(largest[1]).reduce_max();
    let is_zero = squares == 0.0 && largest == 0.0;
    (is_zero || (1e-20..f32::MAX).contains(&squares)).then(|| Size {
        largest: largest.into(),
        squares: squares.into(),
        count: block.len() as u64,
    })
}

/// How two arrays differ.
#[derive(Clone, Copy, Debug, Default)]
pub struct Distance {
    /// The sum of the squares of the differences.
    pub squares: f64,
    /// The number of places where the difference is not zero. It may be NaN.
    pub unequal: u64,
}

impl Distance {
    fn merge(&mut self, other: Self) {
        self.squares += other.squares;
        self.unequal += other.unequal;
    }
}

/// The distance within each pair of arrays of one shape and type.
///
/// Differences of float32 are rounded to float32, and all others to float64, in which the squares
/// are summed. A NaN among the differences gives NaN, and otherwise an infinity gives infinity.
pub fn distances(
    pairs: &[[ArrayView; 2]],
    runtime: Runtime,
    stop: Stop,
) -> Result<Vec<Result<Distance>>> {
    // What one array repeats, the other may store.
    let len =
        |[one, _]: &[ArrayView; 2]| one.stored_len().saturating_mul(one.layout.repeat as usize);
    batch::run(pairs, Crew::new(runtime, stop), len, distance)
}

fn distance(pair: &[ArrayView; 2], crew: Crew) -> Result<Distance> {
    if !pair[0].element.is_same_as(pair[1].element) {
        return Err(Error::invalid("the two arrays have different dtypes"));
    }
    let [one, other] = &array::in_step(pair.each_ref())?;
    let (crew, level) = (crew.sized(one.stored_len() / 2, 0), crew.level);
    let is_float32 = one.element == Element::F32;
    let job = |(): &mut (), range: std::ops::Range<usize>| {
        let mut part = Distance::default();
        for start in range.clone().step_by(BLOCK) {
            let block = start..range.end.min(start + BLOCK);
            floats::for_each(one, block.clone(), level, &mut |left| {
                floats::for_each(other, block.clone(), level, &mut |right| {
                    part.merge(distance_of_block(left, right, is_float32, level));
                });
            });
        }
        Ok(part)
    };
    let (mut total, workers) = (Distance::default(), &mut crew.workers(|| Ok(()))?);
    crew.run_chunks(workers, one.stored_len(), job, |part| total.merge(part))?;
    total.squares *= one.layout.repeat as f64;
    total.unequal *= one.layout.repeat;
    Ok(total)
}

fn distance_of_block(left: Floats, right: Floats, is_float32: bool, level: Level) -> Distance {
    dispatch!(level, simd => match (left, right) {
        (Floats::F32(left), Floats::F32(right)) if is_float32 => {
            compare::<_, _, true>(simd, left, right)
        }
        (Floats::F32(left), Floats::F32(right)) => compare::<_, _, false>(simd, left, right),
        (Floats::F64(left), Floats::F64(right)) => compare::<_, _, false>(simd, left, right),
        _ => unreachable!("both arrays have one type"),
    })
}

#[inline(always)]
fn compare<S: Simd, T: Float, const IN_FLOAT32: bool>(
    simd: S,
    left: &[T],
    right: &[T],
) -> Distance {
    let (zero, one) = (f64x8::splat(simd, 0.0), f64x8::splat(simd, 1.0));
    let (mut squares, mut unequal) = ([zero; 2], zero);
    let mut add = {
        #[inline(always)]
        |left: &[T; GROUP], right: &[T; GROUP]| {
            let [low, high] = if IN_FLOAT32 {
                let difference = T::narrow(simd, left) - T::narrow(simd, right);
                <f32 as Float>::widen(simd, &difference.to_array())
            } else {
                let (left, right) = (T::widen(simd, left), T::widen(simd, right));
                [left[0] - right[0], left[1] - right[1]]
            };
            squares = [low.mul_add(low, squares[0]), high.mul_add(high, squares[1])];
            unequal += low.simd_eq(zero).select(zero, one) + high.simd_eq(zero).select(zero, one);
        }
    };
    let ((left, left_tail), (right, right_tail)) = (left.as_chunks(), right.as_chunks());
    for (left, right) in left.iter().zip(right) {
        prefetch(left);
        prefetch(right);
        add(left, right);
    }
    if !left_tail.is_empty() {
        add(&padded(left_tail), &padded(right_tail));
    }
    Distance {
        squares: (squares[0] + squares[1]).reduce_sum(),
        unequal: unequal.reduce_sum() as u64,
    }
}

/// Zeros add nothing to a norm.
#[inline(always)]
fn padded<T: Float, const N: usize>(tail: &[T]) -> [T; N] {
    let mut padded = [T::ZERO; N];
    padded[..tail.len()].copy_from_slice(tail);
    padded
}
