//! Counters that are cheap to increment and cannot overflow.

use std::ops::Range;
use std::sync::Mutex;

use crate::Result;
use crate::array::Word;
use crate::error::try_filled;

/// 32-bit counters. With a `PITCH`, each slot has four copies that far apart. Neighbouring values
/// use different copies, so that a run of equal ones does not wait on a single address; and a
/// constant distance is free, as part of the instruction.
pub(in crate::histogram) struct Counters<const PITCH: usize> {
    cells: Vec<u32>,
    slots: usize,
    /// What `cells` held before they were last cleared; empty until that first happens.
    spilled: Vec<u64>,
    room: usize,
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
        })
    }

    /// To be called before counting `values` more.
    pub fn make_room(&mut self, values: usize) {
        if values > self.room {
            self.fold_copies();
            self.spilled.resize(self.slots, 0);
            for (spilled, cell) in self.spilled.iter_mut().zip(&mut self.cells) {
                *spilled += u64::from(std::mem::take(cell));
            }
            self.room = ROOM;
        }
        self.room -= values;
    }

    /// The count of each slot.
    pub fn totals(&mut self) -> impl ExactSizeIterator<Item = u64> {
        self.fold_copies();
        let spilled = |slot| self.spilled.get(slot).copied().unwrap_or(0);
        let cells = self.cells[..self.slots].iter().enumerate();
        cells.map(move |(slot, &count)| u64::from(count) + spilled(slot))
    }

    /// Moves all counts to the first copy, which has room for them.
    fn fold_copies(&mut self) {
        if PITCH > 0 {
            let (first, others) = self.cells.split_at_mut(PITCH);
            for copy in others.chunks_mut(PITCH) {
                for (total, cell) in first.iter_mut().zip(copy) {
                    *total += std::mem::take(cell);
                }
            }
        }
    }

    /// The counters for a loop to hold in a register.
    #[inline(always)]
    pub(super) fn cells(&mut self) -> Cells<'_, PITCH> {
        Cells(&mut self.cells)
    }

    /// Counts each word in the slot of its own number.
    pub fn count_words<W: Word + Into<usize>>(&mut self, words: &[W]) {
        let mut cells = self.cells();
        assert!(cells.slots() >> (8 * size_of::<W>()) > 0);
        let (eights, rest) = words.as_chunks::<8>();
        for eight in eights {
            // SAFETY: there is a slot for every value of `W`, as asserted above.
            unsafe { cells.count_unchecked(eight.map(Into::into)) };
        }
        rest.iter().for_each(|&word| cells.add(word.into(), 1));
    }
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

/// Counters for 16-bit patterns fill a megabyte, whose page faults would cost as much as counting
/// two million values. So a few are kept. The lock is only ever tried: a fork may leave it held.
static SPARE: Mutex<Vec<Vec<u32>>> = Mutex::new(Vec::new());
const SPARE_LENGTHS: Range<usize> = 1 << 18..1 << 19;
const MOST_SPARE: usize = 8;

fn zeros(len: usize) -> Result<Vec<u32>> {
    if SPARE_LENGTHS.contains(&len)
        && let Some(mut cells) = SPARE.try_lock().ok().and_then(|mut spare| spare.pop())
    {
        cells.clear();
        cells.resize(len, 0);
        return Ok(cells);
    }
    try_filled(0, len)
}

impl<const PITCH: usize> Drop for Counters<PITCH> {
    fn drop(&mut self) {
        if SPARE_LENGTHS.contains(&self.cells.len())
            && let Ok(mut spare) = SPARE.try_lock()
            && spare.len() < MOST_SPARE
        {
            spare.push(std::mem::take(&mut self.cells));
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
            counters.make_room(ROOM);
            counters.cells[300 + 7] += ROOM as u32;
        }
        assert_eq!(counters.totals().nth(7), Some(3 << 31));
    }
}
