//! The process's kernel and thread count.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use tallyboard_core::runtime::{Kernel, Runtime};

use crate::errors::guarded;

static RUNTIME: Mutex<Option<Runtime>> = Mutex::new(None);

/// Call with the GIL held.
pub fn current() -> PyResult<Runtime> {
    let mut runtime = RUNTIME.lock().unwrap_or_else(PoisonError::into_inner);
    match *runtime {
        Some(runtime) => Ok(runtime),
        None => Ok(*runtime.insert(guarded(Runtime::from_environment)?)),
    }
}

/// The kernel's name and the thread count in use.
#[pyfunction]
pub fn runtime() -> PyResult<(&'static str, usize)> {
    current().map(|runtime| (runtime.kernel.name(), runtime.threads))
}

/// The kernels that this CPU can run, fastest first.
#[pyfunction]
pub fn kernels() -> Vec<&'static str> {
    Kernel::available().iter().map(Kernel::name).collect()
}

/// Overrides the environment, so that tests and benchmarks can compare settings in one process.
#[pyfunction]
pub fn configure(kernel: &str, threads: usize) -> PyResult<()> {
    let kernel = guarded(|| Kernel::named(kernel))?;
    *RUNTIME.lock().unwrap_or_else(PoisonError::into_inner) = Some(Runtime { kernel, threads });
    Ok(())
}

/// How often torch's OpenMP team has done the work, for tests and benchmarks.
#[pyfunction]
pub fn times_borrowed() -> u64 {
    tallyboard_core::histogram::times_borrowed()
}
