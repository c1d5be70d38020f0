//! Shares numbered jobs between threads that live for one call.
//!
//! There is no pool: its threads would be missing in a forked child, which then waits for ever.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// Runs `job` for each index below `jobs`. Each of `workers` is the state of one thread, the
/// first being the caller's. Returns the results in order, whichever thread made them.
pub(super) fn run<W: Send, R: Send>(
    workers: &mut [W],
    jobs: usize,
    job: impl Fn(&mut W, usize) -> R + Sync,
) -> Vec<R> {
    let (own, others) = workers.split_first_mut().expect("at least one worker");
    if others.is_empty() {
        return (0..jobs).map(|index| job(own, index)).collect();
    }
    // Jobs are claimed one by one, so a thread that starts late or shares its core does fewer.
    let next = AtomicUsize::new(0);
    let work = |worker: &mut W| -> Vec<(usize, R)> {
        std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|&index| index < jobs)
            .map(|index| (index, job(worker, index)))
            .collect()
    };
    let mut results = thread::scope(|scope| {
        // A thread that the OS refuses leaves its share to the others.
        let spawn = |worker| thread::Builder::new().spawn_scoped(scope, || work(worker));
        let threads: Vec<_> = others.iter_mut().flat_map(spawn).collect();
        let mut results = work(own);
        for thread in threads {
            results.extend(thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        results
    });
    results.sort_unstable_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// A stored array cut into ranges that depend on its length alone, so that sums do too.
pub(super) struct Chunks {
    len: usize,
    size: usize,
}

impl Chunks {
    /// A thread takes about as long to start as this many values take to count.
    pub const SMALLEST: usize = 1 << 16;
    /// Far from overflowing a 32-bit counter.
    const LARGEST: usize = 1 << 26;
    /// Bounds the memory for results, up to `LARGEST`.
    const USUAL_MOST: usize = 1024;

    pub fn new(len: usize) -> Self {
        let size = (len / Self::USUAL_MOST).next_power_of_two();
        let size = size.clamp(Self::SMALLEST, Self::LARGEST);
        Self { len, size }
    }

    pub fn count(&self) -> usize {
        self.len.div_ceil(self.size)
    }

    pub fn range(&self, index: usize) -> std::ops::Range<usize> {
        index * self.size..self.len.min((index + 1) * self.size)
    }
}

/// How many of `limit` threads pay off for `len` values, if each needs `counters` of its own.
pub(super) fn thread_count(len: usize, counters: usize, limit: usize) -> usize {
    let share = (2 * Chunks::SMALLEST).max(2 * counters);
    (len / share).clamp(1, limit.max(1))
}
