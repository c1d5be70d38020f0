//! Runs one function on several threads at once.
//!
//! After an operation, torch's OpenMP workers spin on the other cores for some milliseconds, and a
//! thread of our own would compete with them. So they do the work while they spin ([`openmp`]), and
//! threads of our own do it at all other times ([`kept`]).

mod kept;
#[cfg(target_os = "linux")]
mod openmp;
mod os;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use os::FloatMode;

/// What each thread runs, given its seat. It never unwinds.
type Task<'a> = &'a (dyn Fn(usize) + Sync);

static BORROWED: AtomicU64 = AtomicU64::new(0);

/// How often an OpenMP team has done the work, for tests and benchmarks.
pub fn times_borrowed() -> u64 {
    BORROWED.load(Relaxed)
}

/// Calls `work` with seat 0 on this thread, and with each other seat below `seats` on at most one
/// other thread. A seat may stay empty, so the caller's call must be able to do all the work.
pub(super) fn run(seats: usize, work: impl Fn(usize) + Sync) {
    let (mode, panic) = (FloatMode::current(), Mutex::new(None));
    let task = |seat| {
        let work = AssertUnwindSafe(|| work(seat));
        let outcome = match seat {
            0 => catch_unwind(work),
            _ if seat < seats => mode.during(|| catch_unwind(work)),
            _ => Ok(()),
        };
        if let Err(payload) = outcome {
            *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    };
    #[cfg(target_os = "linux")]
    if openmp::run_or(&task, || kept::run(seats, &task)) {
        BORROWED.fetch_add(1, Relaxed);
    }
    #[cfg(not(target_os = "linux"))]
    kept::run(seats, &task);
    if let Some(payload) = panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(payload);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn a_panic_on_another_thread_reaches_the_caller_and_the_thread_works_on() {
        for _ in 0..2 {
            let has_come = AtomicBool::new(false);
            let work = |seat| {
                if seat == 1 {
                    has_come.store(true, Relaxed);
                    resume_unwind(Box::new("from seat 1"));
                }
                std::thread::sleep(std::time::Duration::from_millis(1));
            };
            let attempt = || catch_unwind(AssertUnwindSafe(|| run(2, work))).err();
            let payload = std::iter::repeat_with(attempt).find(|_| has_come.load(Relaxed));
            assert_eq!(
                payload.flatten().unwrap().downcast_ref(),
                Some(&"from seat 1")
            );
        }
    }
}
