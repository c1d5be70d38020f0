//! Shares numbered jobs between threads.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use fearless_simd::Level;

use super::threads;
use crate::error::{try_collect, try_with_capacity};
use crate::runtime::Runtime;
use crate::{Error, Result};

/// Asked whether to give up with [`Error::Interrupted`], about every tenth of a second or more
/// often. Only the calling thread asks, and no other works meanwhile, so the function may fork.
pub type Stop<'a> = &'a (dyn Fn() -> bool + Sync);

/// A thread pays off from this many values to count.
const VALUES_PER_THREAD: usize = 1 << 15;
/// Threads work for this long, and then wait while the caller asks whether to stop.
const ROUND: Duration = Duration::from_millis(100);

/// What one thread keeps between its jobs.
pub(super) trait Worker: Send {
    /// Called when its thread runs out of jobs, to add up what is in that core's cache.
    fn wind_up(&mut self) {}
}

impl Worker for () {}

/// What one reduction may use.
#[derive(Clone, Copy)]
pub(super) struct Crew<'a> {
    pub level: Level,
    pub threads: usize,
    pub stop: Stop<'a>,
}

impl<'a> Crew<'a> {
    pub fn new(runtime: Runtime, stop: Stop<'a>) -> Self {
        Self {
            level: runtime.kernel.level,
            threads: runtime.threads.max(1),
            stop,
        }
    }

    /// The part of this crew that pays off for `len` values, if each thread needs `counters`.
    pub fn sized(self, len: usize, counters: usize) -> Self {
        let share = VALUES_PER_THREAD.max(2 * counters);
        let threads = (len / share).clamp(1, self.threads);
        Self { threads, ..self }
    }

    /// The crew for a short job that is itself one of many on threads.
    pub fn alone(self) -> Self {
        Self {
            threads: 1,
            stop: &|| false,
            ..self
        }
    }

    /// One state for each thread.
    pub fn workers<W>(self, mut new: impl FnMut() -> Result<W>) -> Result<Vec<W>> {
        let mut workers = try_with_capacity(self.threads)?;
        for _ in 0..self.threads {
            workers.push(new()?);
        }
        Ok(workers)
    }

    /// [`Self::run`], with a job for each chunk of `len` stored elements.
    pub fn run_chunks<W: Worker, R: Send>(
        self,
        workers: &mut [W],
        len: usize,
        job: impl Fn(&mut W, Range<usize>) -> Result<R> + Sync,
        collect: impl FnMut(R),
    ) -> Result<()> {
        let size = chunk_size(len);
        let job = |worker: &mut W, index| job(worker, index * size..len.min((index + 1) * size));
        self.run(workers, len.div_ceil(size), job, collect)
    }

    /// Runs `job` for each index below `jobs`, until one fails. Each of `workers` is the state of
    /// one thread, the first being the caller's. `collect` gets the results in order.
    pub fn run<W: Worker, R: Send>(
        self,
        workers: &mut [W],
        jobs: usize,
        job: impl Fn(&mut W, usize) -> Result<R> + Sync,
        mut collect: impl FnMut(R),
    ) -> Result<()> {
        if workers.len() == 1 || jobs < 2 {
            return (0..jobs).try_for_each(|index| {
                if index > 0 {
                    self.go_on()?;
                }
                job(&mut workers[0], index).map(&mut collect)
            });
        }
        let mut results = try_collect((0..jobs).map(|_| None))?;
        self.in_rounds(workers, &mut results, job)?;
        results.into_iter().flatten().for_each(collect);
        Ok(())
    }

    /// Each thread starts on a share of its own, which its core may still hold from the last pass
    /// or from torch's operation. It goes on with the others', so a late thread does less.
    fn in_rounds<W: Worker, R: Send>(
        self,
        workers: &mut [W],
        results: &mut [Option<R>],
        job: impl Fn(&mut W, usize) -> Result<R> + Sync,
    ) -> Result<()> {
        let size = results.len().div_ceil(workers.len());
        let shares = results.chunks_mut(size).enumerate();
        let shares = try_collect(shares.map(|(i, share)| Mutex::new((i * size..).zip(share))))?;
        let (workers, failure) = (
            try_collect(workers.iter_mut().map(Mutex::new))?,
            OnceLock::new(),
        );
        loop {
            let end = Instant::now() + ROUND;
            threads::run(shares.len(), |seat| {
                let mut worker = locked(&workers[seat]);
                for share in shares[seat..].iter().chain(&shares[..seat]) {
                    while let Some((index, result)) = { locked(share).next() } {
                        match job(&mut worker, index) {
                            Ok(value) => *result = Some(value),
                            Err(error) => drop(failure.set(error)),
                        }
                        if failure.get().is_some() || Instant::now() >= end {
                            return;
                        }
                    }
                }
                worker.wind_up();
            });
            let is_done = shares.iter().all(|share| locked(share).size_hint().0 == 0);
            if is_done || failure.get().is_some() {
                return failure.into_inner().map_or(Ok(()), Err);
            }
            self.go_on()?;
        }
    }

    fn go_on(self) -> Result<()> {
        match (self.stop)() {
            true => Err(Error::Interrupted),
            false => Ok(()),
        }
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The chunks of an array the size of a layer, which are short so that threads end together.
pub(super) const SHORT_CHUNK: usize = 1 << 14;
/// The least chunk of a longer array.
pub(super) const USUAL_CHUNK: usize = 1 << 16;
/// Takes a few hundredths of a second at worst, after which a thread can stop.
pub(super) const LARGEST_CHUNK: usize = 1 << 22;

/// Chunks depend on the array's length alone, so that sums do too.
pub(super) fn chunk_size(len: usize) -> usize {
    const MOST_SHORT_CHUNKS: usize = 64;
    /// Bounds the memory for results, up to [`LARGEST_CHUNK`].
    const USUAL_MOST_CHUNKS: usize = 1024;
    if len <= MOST_SHORT_CHUNKS * SHORT_CHUNK {
        return SHORT_CHUNK;
    }
    let size = (len / USUAL_MOST_CHUNKS).next_power_of_two();
    size.clamp(USUAL_CHUNK, LARGEST_CHUNK)
}
