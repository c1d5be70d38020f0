//! The loops over values. All but those in `pairs` are written once for every instruction set.
//!
//! Another thread may write to a block while it is read, so no index is trusted because of an
//! earlier look at the same value.

mod binned_tally;
mod counters;
mod default_tally;
mod float;
mod halves;
mod moments;
mod pairs;
mod search;
mod slots;
mod spare;
mod table;

pub(super) use binned_tally::BinnedTally;
pub(super) use counters::{Counters, pitch};
pub(super) use default_tally::{DefaultTally, HalfTally, block_in_place, halves_are_best_paired};
pub(super) use float::{Float, Stored};
pub(super) use halves::Half;
pub(super) use moments::stats;
pub(super) use search::Search;

/// The values that a kernel takes in one step: one AVX-512 register of float32.
pub(super) const GROUP: usize = 16;

/// Asks for the memory that a loop will reach soon. The CPU's own look-ahead stops at each page.
#[inline(always)]
pub(super) fn prefetch<T>(values: &T) {
    prefetch_at(values, 4096);
}

/// The same, at a distance of the caller's choice.
#[inline(always)]
fn prefetch_at<T>(_values: &T, _bytes_ahead: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..size_of::<T>().div_ceil(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        let ahead = std::ptr::from_ref(_values).wrapping_byte_add(_bytes_ahead + 64 * line);
        // SAFETY: every x86-64 CPU has SSE, and a prefetch may name any address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(ahead.cast()) };
    }
}

/// Values from all over a block that is not empty. The stride is odd, so as to meet each column.
fn sample<T: Copy>(block: &[T]) -> [T; pairs::SAMPLE] {
    let stride = (block.len() / pairs::SAMPLE).saturating_sub(1) | 1;
    std::array::from_fn(|i| block[(i * stride).min(block.len() - 1)])
}
