//! Counters that are cheap to increment and cannot overflow.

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
            cells: try_filled(0, (COPIES - 1) * PITCH + slots)?,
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

    /// Gives `visit` each slot with a count. A slot can come twice.
    #[inline]
    pub fn for_each(mut self, mut visit: impl FnMut(usize, u64)) {
        self.fold_copies();
        for (slot, &count) in self.cells[..self.slots].iter().enumerate() {
            if count > 0 {
                visit(slot, count.into());
            }
        }
        for (slot, &count) in self.spilled.iter().enumerate() {
            visit(slot, count);
        }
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
        let mut total = 0;
        counters.for_each(|slot, count| total += count * u64::from(slot == 7));
        assert_eq!(total, 3 << 31);
    }
}
