//! The table that counts pairs of codes.

use std::array::from_fn;

use fearless_simd::{Level, dispatch, prelude::*, u32x16};

use crate::histogram::kernels::GROUP;
use crate::histogram::kernels::spare::Spare;

/// The values that make one group of pairs.
pub const STEP: usize = 2 * GROUP;
/// The most columns of a table.
const MOST_COLUMNS: usize = 256;

/// How many steps lie between finding pairs and counting them, so that vector and scalar units
/// work side by side.
const LAG: usize = 8;
/// Every `u16` is a valid index. The last few counters are never read.
const CELLS: usize = 1 << 16;
/// Far from overflowing a counter, here or where the counts go.
const MOST_STEPS: usize = 1 << 20;

/// Tables whose counters are all zero.
static SPARE: Spare<u32> = Spare::new();

/// The pair of codes `a` and `b` has the index `a * columns + b`.
pub struct Square {
    /// 16-bit counters would take half the cache, but on Zen 3 nearly twice the time.
    cells: Vec<u32>,
    rows: usize,
    columns: usize,
    waiting: Waiting,
    /// Since the table was last clear.
    steps: usize,
}

/// A ring of the indices that are yet to be counted. It shares no cache line with another thread's.
#[repr(align(64))]
struct Waiting([[u16; GROUP]; LAG]);

impl Waiting {
    /// Indices of counters that are never read.
    fn none() -> Self {
        Self([from_fn(|lane| u16::MAX - lane as u16); LAG])
    }
}

impl Square {
    /// Columns come in whole vectors. `None` if the table is too large, or memory is short.
    pub fn new(rows: usize, columns: usize) -> Option<Self> {
        assert_eq!(columns % GROUP, 0);
        if columns > MOST_COLUMNS || rows * columns > CELLS - GROUP {
            return None;
        }
        let fresh = || bytemuck::try_zeroed_vec(CELLS).ok();
        Some(Self {
            cells: SPARE.take().or_else(fresh)?,
            rows,
            columns,
            waiting: Waiting::none(),
            steps: 0,
        })
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn is_clear(&self) -> bool {
        self.steps == 0
    }

    /// Whether the counts must be taken before many more are added.
    pub fn is_full(&self) -> bool {
        self.steps >= MOST_STEPS
    }

    /// Counts the pairs that `indices_of` gives for each step.
    #[inline(always)]
    pub fn count<T>(
        &mut self,
        steps: &[[T; STEP]],
        mut indices_of: impl FnMut(usize, &[T; STEP]) -> [u16; GROUP],
    ) {
        let cells = self.cells.first_chunk_mut().expect("all cells");
        self.steps += steps.len();
        for (i, step) in steps.iter().enumerate() {
            let (found, earlier) = (indices_of(i, step), &mut self.waiting.0[i % LAG]);
            increment(cells, earlier);
            *earlier = found;
        }
    }

    /// Gives `visit` the count of each code in use, as a row and as a column. Clears the table.
    pub fn take_counts(&mut self, level: Level, visit: &mut dyn FnMut(usize, u32)) {
        if std::mem::take(&mut self.steps) == 0 {
            return;
        }
        let cells = self.cells.first_chunk_mut().expect("all cells");
        for indices in &std::mem::replace(&mut self.waiting, Waiting::none()).0 {
            increment(cells, indices);
        }
        let mut visit = |code, count| (count > 0).then(|| visit(code, count));
        let mut columns = [0; MOST_COLUMNS];
        let rows = cells.chunks_exact_mut(self.columns).take(self.rows);
        dispatch!(level, simd => for (code, row) in rows.enumerate() {
            visit(code, take_row(simd, row, &mut columns));
        });
        for (code, count) in columns.into_iter().enumerate() {
            visit(code, count);
        }
    }
}

#[inline(always)]
fn increment(cells: &mut [u32; CELLS], indices: &[u16; GROUP]) {
    // SAFETY: a reference is a valid pointer. Volatile, because taking lanes out of a vector
    // register is slower than loading each.
    let load = |index: &u16| unsafe { std::ptr::read_volatile(index) };
    for eight in indices.as_chunks::<8>().0 {
        for index in eight.each_ref().map(load) {
            let cell = &mut cells[usize::from(index)];
            *cell = cell.wrapping_add(1);
        }
    }
}

/// Moves a row's counts to `columns`, and returns their sum.
#[inline(always)]
fn take_row<S: Simd>(simd: S, row: &mut [u32], columns: &mut [u32]) -> u32 {
    let mut sums = u32x16::splat(simd, 0);
    for (cells, columns) in row
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(columns.as_chunks_mut().0)
    {
        let counts = u32x16::load_array(simd, std::mem::take(cells));
        (u32x16::load_array(simd, *columns) + counts).store_array(columns);
        sums += counts;
    }
    sums.reduce_sum()
}

impl Drop for Square {
    fn drop(&mut self) {
        if self.is_clear() {
            SPARE.keep(std::mem::take(&mut self.cells));
        }
    }
}
