//! Turns a shortage of memory into an error.
//!
//! A file decides how many small things the reader allocates, and the standard library aborts when
//! it cannot allocate one. So the reader checks now and then that there is room for many more.

use std::cell::Cell;
use std::hint::black_box;

use crate::Result;
use crate::error::{try_grow, try_with_capacity};

/// How many bytes may be allocated between two checks.
const UNCHECKED: usize = 1 << 18;
/// What a check asks for besides. Python's allocator takes a megabyte at a time.
const MARGIN: usize = 3 << 20;
/// What an allocator needs for itself, for each allocation.
const OVERHEAD: usize = 64;

thread_local! {
    static SINCE_CHECK: Cell<usize> = const { Cell::new(0) };
}

/// Fails unless about this many bytes can be allocated next.
#[inline]
pub fn require_room(bytes: usize) -> Result<()> {
    let since_check = SINCE_CHECK.get().saturating_add(bytes);
    if since_check < UNCHECKED {
        SINCE_CHECK.set(since_check + OVERHEAD);
        return Ok(());
    }
    let mut trial = black_box(try_with_capacity::<u8>(bytes.saturating_add(MARGIN))?);
    // Once glibc has freed a large block, it keeps blocks of that size in its heap. The columns
    // would then be copied as they grow, so the block is made small first.
    trial.shrink_to(1);
    black_box(trial);
    SINCE_CHECK.set(0);
    Ok(())
}

/// `Vec::push` that can fail.
#[inline(always)]
pub(super) fn push<T>(items: &mut Vec<T>, item: T) -> Result<()> {
    if items.len() == items.capacity() {
        grow(items)?;
    }
    items.push(item);
    Ok(())
}

#[cold]
fn grow<T>(items: &mut Vec<T>) -> Result<()> {
    // A large vector's own failure leaves room to report it.
    let added = size_of::<T>() * items.len().max(4);
    if added < UNCHECKED {
        require_room(added)?;
    }
    try_grow(items, 1)
}
