//! Finds buckets between uneven edges: a table narrows the choice, and a short search ends it.
//!
//! Values are divided into *cells* by the leading bits of their float32 form, read as an ordered
//! integer. The table says how many edges lie in earlier cells. Most cells hold one edge at most,
//! so one comparison is left.

use std::hint::select_unpredictable;

use fearless_simd::{Level, dispatch};

use super::counters::Cells;
use super::{Float, prefetch};
use crate::Result;
use crate::error::{try_filled, try_with_capacity};

/// Usual data meets a small part of the cells, which stays in the L1 cache.
const MOST_CELLS: usize = 1 << 14;
/// The table takes longer to fill than it saves, unless there are this many values for each cell.
const VALUES_PER_CELL: usize = 4;
/// Searches run in step with each other, so that their loads overlap and nothing branches.
const AT_ONCE: usize = 8;
/// How many values have their cells found at a time.
const RUN: usize = 256;
/// Edges that are all smaller than this are magnified, or float32 might not tell them apart.
const TINY: f64 = 1e-30;

pub(in crate::histogram) struct Search {
    /// The first value of each bucket and the first past the last, then NaN as far as a search can
    /// reach. A value's *rank* is how many of these are at most that value.
    bounds: Bounds,
    highest_rank: usize,
    /// What float64 values are multiplied by before their cells are found.
    zoom: Option<f64>,
    grid: Grid,
    /// The lowest rank in each cell.
    ranks: Vec<u32>,
    /// A power of two. No cell holds twice this many bounds.
    first_stride: usize,
}

/// In the type of the values, which then need no conversion.
enum Bounds {
    F32(Vec<f32>),
    F64(Vec<f64>),
}

#[derive(Clone, Copy)]
struct Grid {
    low: f32,
    high: f32,
    shift: u32,
}

impl Grid {
    /// Never decreases as the value grows. NaN is in the first cell.
    #[inline(always)]
    fn cell(self, value: f32) -> u32 {
        let raised = if value > self.low { value } else { self.low };
        let clamped = if raised < self.high {
            raised
        } else {
            self.high
        };
        ordered(clamped).wrapping_sub(ordered(self.low)) as u32 >> self.shift
    }
}

/// An integer that sorts as the float does, with both zeros equal.
#[inline(always)]
fn ordered(value: f32) -> i32 {
    let (bits, magnitude) = (value.to_bits() as i32, value.abs().to_bits() as i32);
    if bits < 0 { -magnitude } else { magnitude }
}

fn rounded_up(bound: f64) -> f32 {
    let nearest = bound as f32;
    if f64::from(nearest) < bound {
        nearest.next_up()
    } else {
        nearest
    }
}

fn padded<T: Float>(bounds: impl Iterator<Item = T>, len: usize) -> Result<Vec<T>> {
    try_with_capacity(len).map(|mut padded| {
        padded.extend(bounds);
        padded.resize(len, T::NAN);
        padded
    })
}

impl Search {
    /// For about `values` values, which are float32 if `single` and otherwise float64.
    pub fn new(edges: &[f64], values: usize, single: bool) -> Result<Self> {
        let bins = edges.len() - 1;
        // Infinities belong to no bucket, also beside an infinite edge.
        let past_last = edges[bins].min(f64::MAX).next_up();
        let bounds = || {
            edges[..bins]
                .iter()
                .map(|edge| edge.max(f64::MIN))
                .chain([past_last])
        };

        let largest = edges[0].abs().max(edges[bins].abs());
        let zoom = (!single && largest < TINY).then(|| largest.recip().min(f64::MAX));
        let narrowed = |edge: f64| zoom.map_or(edge, |zoom| edge * zoom) as f32;
        let mut finite = edges
            .iter()
            .map(|&edge| narrowed(edge))
            .filter(|edge| edge.is_finite());
        let low = finite.next().unwrap_or(0.0);
        let high = finite.next_back().unwrap_or(low);
        let mut grid = Grid {
            low,
            high,
            shift: 0,
        };
        let most_cells = (values / VALUES_PER_CELL).clamp(2, MOST_CELLS);
        while grid.cell(high) as usize >= most_cells {
            grid.shift += 1;
        }

        let last_cell = grid.cell(high) as usize;
        let mut ranks = try_filled(0_u32, last_cell + 1)?;
        bounds().for_each(|bound| ranks[last_cell.min(grid.cell(narrowed(bound)) as usize)] += 1);
        let (mut earlier, mut fullest) = (0, 1);
        for rank in &mut ranks {
            fullest = fullest.max(*rank);
            earlier += std::mem::replace(rank, earlier);
        }
        let first_stride = 1 << fullest.ilog2();
        let len = edges.len() + 2 * first_stride;
        let padded = match single {
            true => Bounds::F32(padded(bounds().map(rounded_up), len)?),
            false => Bounds::F64(padded(bounds(), len)?),
        };
        Ok(Self {
            bounds: padded,
            highest_rank: edges.len(),
            zoom,
            grid,
            ranks,
            first_stride,
        })
    }

    /// Counts each value in the slot of its rank, which is one more than its bucket.
    #[inline(never)]
    pub(super) fn count<T: Float, const PITCH: usize>(
        &self,
        level: Level,
        mut counters: Cells<PITCH>,
        block: &[T],
    ) {
        assert!(counters.slots() > self.highest_rank);
        let (grid, last_cell) = (self.grid, self.ranks.len() as u32 - 1);
        let bounds: &[T] = match &self.bounds {
            Bounds::F32(bounds) if size_of::<T>() == 4 => bytemuck::cast_slice(bounds),
            Bounds::F64(bounds) if size_of::<T>() == 8 => bytemuck::cast_slice(bounds),
            _ => unreachable!("the search was made for the other type"),
        };
        let mut cells = [0; RUN];
        for run in block.chunks(RUN) {
            let places = cells.iter_mut().zip(run);
            dispatch!(level, _simd => match self.zoom {
                None => for (cell, value) in places {
                    *cell = grid.cell(value.to_f32()).min(last_cell);
                },
                Some(zoom) => for (cell, &value) in places {
                    *cell = grid.cell((value.into() * zoom) as f32).min(last_cell);
                },
            });
            // The rest is built without AVX2, whose gathers are slower than plain loads.
            let (groups, tail) = run.as_chunks::<AT_ONCE>();
            for (values, cells) in groups.iter().zip(cells.as_chunks().0) {
                prefetch(values);
                // SAFETY: the cells were capped. No value passes a NaN bound, so no rank is above
                // the highest, which has a slot as asserted above.
                unsafe { counters.count_unchecked(self.ranks_of(bounds, values, cells)) };
            }
            for (&value, &cell) in tail.iter().zip(&cells[groups.len() * AT_ONCE..]) {
                // SAFETY: the cells were capped.
                let [rank] = unsafe { self.ranks_of(bounds, &[value], &[cell]) };
                counters.add(rank, 1);
            }
        }
    }

    /// # Safety
    /// Every cell is in the table, and the bounds are this search's own.
    #[inline(always)]
    unsafe fn ranks_of<T: Float, const N: usize>(
        &self,
        bounds: &[T],
        values: &[T; N],
        cells: &[u32; N],
    ) -> [usize; N] {
        // SAFETY: the caller's promise.
        let lowest = |cell: u32| unsafe { *self.ranks.get_unchecked(cell as usize) as usize };
        // SAFETY: a cell's rank is at most the number of edges, the strides add up to less than
        // twice the first, and the bounds are padded by that much.
        let bound = |index: usize| unsafe { *bounds.get_unchecked(index) };
        let (mut ranks, mut stride) = (cells.map(lowest), self.first_stride);
        while stride > 1 {
            for (rank, &value) in ranks.iter_mut().zip(values) {
                let is_past = bound(*rank + stride - 1) <= value;
                *rank = select_unpredictable(is_past, *rank + stride, *rank);
            }
            stride /= 2;
        }
        for (rank, &value) in ranks.iter_mut().zip(values) {
            *rank += usize::from(bound(*rank) <= value);
        }
        ranks
    }
}
