//! Runs long computations without the GIL, and lets signal handlers run meanwhile.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use pyo3::marker::Ungil;
use pyo3::prelude::*;
use tallyboard_core::histogram::Stop;
use tallyboard_core::runtime::Runtime;

use crate::errors::guarded;
use crate::{memory, settings};

/// Less work than this keeps the GIL. It takes about a millisecond, and getting the GIL back from
/// a busy thread takes five.
const RELEASE_GIL_FROM: usize = 1 << 20;
/// Each look for signals needs the GIL too.
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

/// Runs `work` on this many elements, without the GIL if they are many.
pub fn sized<T: Ungil>(py: Python, elements: usize, work: impl Ungil + FnOnce() -> T) -> T {
    if elements < RELEASE_GIL_FROM {
        work()
    } else {
        py.detach(work)
    }
}

/// Like [`sized`]. If a signal handler raises, `work` is told to stop and that exception is raised.
pub fn interruptible<T: Send>(
    py: Python,
    elements: usize,
    work: impl Send + FnOnce(Runtime, Stop) -> tallyboard_core::Result<T>,
) -> PyResult<T> {
    memory::require_reserve()?;
    let runtime = settings::current()?;
    if elements < RELEASE_GIL_FROM {
        return guarded(|| work(runtime, &|| false));
    }
    let (raised, last_look) = (OnceLock::new(), Mutex::new(Instant::now()));
    let stop = || {
        let mut last_look = last_look.lock().unwrap_or_else(PoisonError::into_inner);
        if last_look.elapsed() >= BETWEEN_LOOKS {
            if let Some(Err(error)) = Python::try_attach(|py| py.check_signals()) {
                raised.get_or_init(|| error);
            }
            *last_look = Instant::now();
        }
        raised.get().is_some()
    };
    let result = py.detach(|| guarded(|| work(runtime, &stop)));
    raised.into_inner().map_or(result, Err)
}
