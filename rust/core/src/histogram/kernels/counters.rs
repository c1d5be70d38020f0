//! Counters that are cheap to increment and cannot overflow.

use crate::Result;
use crate::array::Word;
use crate::error::try_filled;

/// `COPIES` 32-bit counters for each slot. Neighbouring values use different copies, so that a
/// run of equal ones, such as the zeros after a ReLU, does not wait on a single address.
pub(in crate::histogram) struct Counters<const COPIES: usize> {
    cells: Vec<[u32; COPIES]>,
    /// What `cells` held before they were last cleared; empty until that first happens.
    spilled: Vec<u64>,
    room: usize,
}

impl<const COPIES: usize> Counters<COPIES> {
    /// Short of `u32::MAX` by more than the increments that a kernel may hold back.
    const ROOM: usize = 1 << 31;

    pub fn new(slots: usize) -> Result<Self> {
        Ok(Self {
            cells: try_filled([0; COPIES], slots)?,
            spilled: Vec::new(),
            room: Self::ROOM,
        })
    }

    /// To be called before counting `values` more.
    pub fn make_room(&mut self, values: usize) {
        if values > self.room {
            self.spilled.resize(self.cells.len(), 0);
            for (spilled, cell) in self.spilled.iter_mut().zip(&mut self.cells) {
                *spilled += total(cell);
                *cell = [0; COPIES];
            }
            self.room = Self::ROOM;
        }
        self.room -= values;
    }

    /// Gives `visit` each slot with a count. A slot can come twice.
    #[inline]
    pub fn for_each(&self, mut visit: impl FnMut(usize, u64)) {
        for (slot, cell) in self.cells.iter().enumerate() {
            if *cell != [0; COPIES] {
                visit(slot, total(cell));
            }
        }
        for (slot, &count) in self.spilled.iter().enumerate() {
            visit(slot, count);
        }
    }

    /// The counters for a loop to hold in a register.
    #[inline(always)]
    pub(super) fn cells(&mut self) -> Cells<'_, COPIES> {
        Cells(&mut self.cells)
    }

    /// Counts each word in the slot of its own number.
    pub fn count_words<W: Word + Into<usize>>(&mut self, words: &[W]) {
        assert!(self.cells.len() >> (8 * size_of::<W>()) > 0);
        let mut cells = self.cells();
        let (eights, rest) = words.as_chunks::<8>();
        for eight in eights {
            // SAFETY: there is a slot for every value of `W`, as asserted above.
            unsafe { cells.count_unchecked(eight.map(Into::into)) };
        }
        rest.iter().for_each(|&word| cells.count(word.into()));
    }
}

#[inline(always)]
fn total<const COPIES: usize>(cell: &[u32; COPIES]) -> u64 {
    cell.iter().map(|&count| u64::from(count)).sum()
}

pub(super) struct Cells<'a, const COPIES: usize>(&'a mut [[u32; COPIES]]);

impl<const COPIES: usize> Cells<'_, COPIES> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub fn count(&mut self, slot: usize) {
        self.0[slot][0] += 1;
    }

    /// Takes eight slots at once: a load that follows a store waits for the store's address, so
    /// finding all the slots first is a third faster than counting each as it is found.
    ///
    /// # Safety
    /// Every slot is below [`Self::len`].
    #[inline(always)]
    pub unsafe fn count_unchecked(&mut self, slots: [usize; 8]) {
        for (lane, slot) in slots.into_iter().enumerate() {
            debug_assert!(slot < self.len());
            // SAFETY: the caller's promise.
            unsafe { self.0.get_unchecked_mut(slot)[lane % COPIES] += 1 };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_survive_the_clearing_of_full_counters() {
        let mut counters = Counters::<4>::new(256).unwrap();
        for _ in 0..3 {
            counters.make_room(Counters::<4>::ROOM);
            counters.cells[7][0] += Counters::<4>::ROOM as u32;
        }
        let mut total = 0;
        counters.for_each(|slot, count| total += count * u64::from(slot == 7));
        assert_eq!(total, 3 << 31);
    }
}
