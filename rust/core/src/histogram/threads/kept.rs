//! Threads of our own, which are kept between calls and end after a while without work.
//!
//! A caller only waits for a thread that has taken up its task. One that wakes late, or cannot be
//! started, leaves its share to the others. A forked child has none of its parent's threads, and
//! starts a pool of its own.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{array, process, ptr, thread};

use super::{Task, os};
use crate::runtime::MOST_THREADS;

/// Waking a thread takes longer than a small reduction, so a thread stays awake for this long.
/// That spans the gap between two passes, or between two calls in a loop.
const SPIN: Duration = Duration::from_micros(100);
/// After this long without work a thread ends. Starting it again then costs next to nothing.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// The deepest job holds four blocks. Tests run unoptimised code with larger frames.
const STACK_BYTES: usize = 1 << 20;

/// Pools are never freed.
static POOL: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());

struct Pool {
    process: u32,
    /// One call has the threads at a time, and others go without.
    is_taken: AtomicBool,
    seats: [Seat; MOST_THREADS - 1],
}

/// On cache lines of its own, since its thread spins on it.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    /// The thread holds this lock while it runs the task.
    state: Mutex<State>,
    is_called: AtomicBool,
    alarm: Condvar,
}

#[derive(Default)]
struct State {
    task: Option<Task<'static>>,
    has_thread: bool,
}

pub fn run(seats: usize, task: Task) {
    let pool = Pool::of_this_process();
    if pool.is_taken.swap(true, Acquire) {
        return task(0);
    }
    let others = &pool.seats[..seats.min(MOST_THREADS) - 1];
    // SAFETY: nothing here unwinds, and every offer is withdrawn before this function returns.
    let offered = unsafe { std::mem::transmute::<Task, Task<'static>>(task) };
    for (seat, number) in others.iter().zip(1..) {
        seat.offer(number, offered);
    }
    task(0);
    others.iter().for_each(Seat::withdraw);
    pool.is_taken.store(false, Release);
}

impl Pool {
    fn of_this_process() -> &'static Self {
        let process = process::id();
        // SAFETY: the pointer is null, or to a pool that is never freed.
        let known = unsafe { POOL.load(Acquire).as_ref() };
        known
            .filter(|pool| pool.process == process)
            .unwrap_or_else(|| {
                // If two threads get here at once, the first one's pool serves for one call.
                let pool: &Self = Box::leak(Box::new(Self {
                    process,
                    is_taken: AtomicBool::new(false),
                    seats: array::from_fn(|_| Seat::default()),
                }));
                POOL.store(ptr::from_ref(pool).cast_mut(), Release);
                pool
            })
    }
}

impl Seat {
    fn offer(&'static self, number: usize, task: Task<'static>) {
        let mut state = self.lock_soon();
        state.task = Some(task);
        if !state.has_thread && os::has_room(4 * STACK_BYTES) {
            let builder = thread::Builder::new().name("tallyboard".into());
            let started = builder
                .stack_size(STACK_BYTES)
                .spawn(move || self.serve(number));
            state.has_thread = started.is_ok();
        }
        drop(state);
        self.is_called.store(true, Relaxed);
        self.alarm.notify_one();
    }

    /// Returns once the task has ended, or can no longer begin.
    fn withdraw(&self) {
        self.lock_soon().task = None;
    }

    fn serve(&self, number: usize) {
        loop {
            spin_until(|| self.is_called.load(Relaxed).then_some(()));
            let mut state = self.lock_soon();
            if state.task.is_none() && !self.is_called.load(Relaxed) {
                let woken = self.alarm.wait_timeout(state, LONGEST_SLEEP);
                let waited;
                (state, waited) = woken.unwrap_or_else(PoisonError::into_inner);
                if waited.timed_out() && state.task.is_none() {
                    state.has_thread = false;
                    return;
                }
            }
            self.is_called.store(false, Relaxed);
            if let Some(task) = state.task.take() {
                task(number);
            }
        }
    }

    /// The lock is seldom held for as long as it takes to fall asleep and wake.
    fn lock_soon(&self) -> MutexGuard<'_, State> {
        spin_until(|| self.state.try_lock().ok())
            .unwrap_or_else(|| self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Gives up after [`SPIN`]. Meanwhile any other thread that wants this core gets it.
fn spin_until<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            None if started.elapsed() < SPIN => thread::yield_now(),
            outcome => return outcome,
        }
    }
}
