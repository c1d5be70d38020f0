//! Counters that are cheap to increment and cannot overflow.

use fearless_simd::{Level, dispatch, prelude::*, u32x16};

use super::GROUP;
use super::spare::Spare;
use crate::Result;
use crate::array::Word;
use crate::error::try_filled;
use crate::histogram::parallel::Worker;

/// 32-bit counters. With a `PITCH`, each slot has four copies that far apart. Neighbouring values
/// use different copies, so that a run of equal ones does not wait on a single address; and a
/// constant distance is free, as part of the instruction.
pub(in crate::histogram) struct Counters<const PITCH: usize> {
    cells: Vec<u32>,
    slots: usize,
    /// What `cells` held before they were last cleared; empty until that first happens.
    spilled: Vec<u64>,
    room: usize,
    is_folded: bool,
}

/// The pitch for this many slots. The excess keeps copies out of each other's cache sets.
pub(in crate::histogram) const fn pitch(slots: usize) -> usize {
    slots + 272
}

const COPIES: usize = 4;
/// How many values are counted between two clearings.
const ROOM: usize = 1 << 31;

impl<const PITCH: usize> Counters<PITCH> {
    pub fn new(slots: usize) -> Result<Self> {
        assert!(PITCH == 0 || slots <= PITCH);
        Ok(Self {
            cells: zeros((COPIES - 1) * PITCH + slots)?,
            slots,
            spilled: Vec::new(),
            room: ROOM,
            is_folded: true,
        })
    }

    /// To be called before counting `values` more.
    pub fn make_room(&mut self, values: usize) -> Result<()> {
        if values > self.room {
            if self.spilled.is_empty() {
                self.spilled = try_filled(0, self.slots)?;
            }
            self.fold_copies();
            for (spilled, cell) in self.spilled.iter_mut().zip(&mut self.cells) {
                *spilled += u64::from(std::mem::take(cell));
            }
            self.room = ROOM;
        }
        self.room -= values;
        Ok(())
    }

    /// Adds the counts of another thread.
    pub fn take_in(&mut self, other: &mut Self) -> Result<()> {
        self.make_room(ROOM - other.room)?;
        other.fold_copies();
        for (total, count) in self.cells.iter_mut().zip(&other.cells[..other.slots]) {
            *total += count;
        }
        if self.spilled.is_empty() {
            std::mem::swap(&mut self.spilled, &mut other.spilled);
        }
        for (total, count) in self.spilled.iter_mut().zip(&other.spilled) {
            *total += count;
        }
        Ok(())
    }

    /// Gives `visit` each slot that is in use with its count, in order.
    #[inline]
    pub fn for_each_used(&mut self, mut visit: impl FnMut(usize, u64)) {
        self.fold_copies();
        let cells = &self.cells[..self.slots];
        if !self.spilled.is_empty() {
            let totals = cells
                .iter()
                .zip(&self.spilled)
                .map(|(&count, more)| u64::from(count) + more);
            let used = totals.enumerate().filter(|&(_, total)| total > 0);
            return used.for_each(|(slot, total)| visit(slot, total));
        }
        dispatch!(Level::baseline(), simd => {
            let (runs, tail) = cells.as_chunks::<GROUP>();
            for (index, run) in runs.iter().enumerate() {
                // A loop over bits, since a branch for each slot would often be mispredicted.
                let mut used = (!u32x16::load_array(simd, *run).simd_eq(0)).to_bitmask() as u16;
                while used != 0 {
                    let lane = used.trailing_zeros() as usize % GROUP;
                    visit(index * GROUP + lane, run[lane].into());
                    used &= used - 1;
                }
            }
            let used = (runs.len() * GROUP..).zip(tail).filter(|&(_, &count)| count > 0);
            used.for_each(|(slot, &count)| visit(slot, count.into()));
        });
    }

    /// Moves all counts to the first copy, which has room for them.
    fn fold_copies(&mut self) {
        if PITCH > 0 && !std::mem::replace(&mut self.is_folded, true) {
            let (first, others) = self.cells.split_at_mut(PITCH);
            for copy in others.chunks_mut(PITCH) {
                for (total, cell) in first[..self.slots].iter_mut().zip(copy) {
                    *total += std::mem::take(cell);
                }
            }
        }
    }

    /// The counters for a loop to hold in a register.
    #[inline(always)]
    pub(super) fn cells(&mut self) -> Cells<'_, PITCH> {
        self.is_folded = false;
        Cells(&mut self.cells)
    }

    /// Counts each word in the slot of its own number.
    pub fn count_words<W: Word + Into<usize>>(&mut self, words: &[W]) {
        let mut cells = self.cells();
        let (eights, rest) = words.as_chunks::<8>();
        if size_of::<W>() > 1 && rarely_repeat(words) {
            // Copies would only push each other out of the cache.
            Cells::<0>(cells.0).count_words(eights);
        } else {
            cells.count_words(eights);
        }
        rest.iter().for_each(|&word| cells.add(word.into(), 1));
    }
}

impl<const PITCH: usize> Worker for Counters<PITCH> {
    fn wind_up(&mut self) {
        self.fold_copies();
    }
}

/// Whether the words at the start of a block nearly all differ from their near neighbours.
#[inline(always)]
fn rarely_repeat<W: Word + Into<usize>>(words: &[W]) -> bool {
    words.first_chunk::<40>().is_some_and(|start| {
        let repeats =
            |gap: usize| (0..32).map(move |i| u16::from(start[i].into() == start[i + gap].into()));
        [1, 2, 3, 8]
            .map(|gap| repeats(gap).sum::<u16>())
            .iter()
            .sum::<u16>()
            <= 1
    })
}

pub(super) struct Cells<'a, const PITCH: usize>(&'a mut [u32]);

impl<const PITCH: usize> Cells<'_, PITCH> {
    #[inline(always)]
    pub fn slots(&self) -> usize {
        self.0.len() - (COPIES - 1) * PITCH
    }

    #[inline(always)]
    pub fn add(&mut self, slot: usize, count: u32) {
        self.0[slot] += count;
    }

    #[inline(always)]
    fn count_words<W: Word + Into<usize>>(&mut self, eights: &[[W; 8]]) {
        assert!(self.slots() >> (8 * size_of::<W>()) > 0);
        for eight in eights {
            // SAFETY: there is a slot for every value of `W`, as asserted above.
            unsafe { self.count_unchecked(eight.map(Into::into)) };
        }
    }

    /// Takes eight slots at once: finding them all first is a third faster than counting each as
    /// it is found.
    ///
    /// # Safety
    /// Every slot is below [`Self::slots`].
    #[inline(always)]
    pub unsafe fn count_unchecked(&mut self, slots: [usize; 8]) {
        for (lane, slot) in slots.into_iter().enumerate() {
            debug_assert!(slot < self.slots());
            // SAFETY: the caller's promise, and the last copy has as many cells as there are slots.
            unsafe { *self.0.get_unchecked_mut(lane % COPIES * PITCH + slot) += 1 };
        }
    }
}

/// Counters for 16-bit patterns, which fill a megabyte.
static SPARE: Spare<u32> = Spare::new();
const SPARE_LENGTH: usize = (COPIES - 1) * pitch(1 << 16) + (1 << 16);

fn zeros(len: usize) -> Result<Vec<u32>> {
    if len == SPARE_LENGTH
        && let Some(mut cells) = SPARE.take()
    {
        cells.fill(0);
        return Ok(cells);
    }
    try_filled(0, len)
}

impl<const PITCH: usize> Drop for Counters<PITCH> {
    fn drop(&mut self) {
        if self.cells.len() == SPARE_LENGTH {
            SPARE.keep(std::mem::take(&mut self.cells));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_survive_the_clearing_of_full_counters() {
        let mut counters = Counters::<300>::new(256).unwrap();
        for _ in 0..3 {
            counters.make_room(ROOM).unwrap();
            counters.cells().0[300 + 7] += ROOM as u32;
        }
        let mut total = Counters::new(256).unwrap();
        total.make_room(1).unwrap();
        total.cells().add(7, 1);
        total.take_in(&mut counters).unwrap();
        let mut used = Vec::new();
        total.for_each_used(|slot, count| used.push((slot, count)));
        assert_eq!(used, [(7, (3 << 31) + 1)]);
    }
}
