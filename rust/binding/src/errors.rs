//! Core errors and panics as Python exceptions.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyUserWarning, PyValueError};
use pyo3::prelude::*;
use pyo3::{PyErrArguments, PyTypeInfo};
use tallyboard_core::Error;

pyo3::create_exception!(
    tallyboard,
    TallyboardWarning,
    PyUserWarning,
    "Something was logged differently than asked, or not at all, and the program goes on."
);

/// An exception that says that the user's input is at fault. See `is_refusal` in `_errors.py`.
#[cold]
pub fn refusal<Kind: PyTypeInfo>(message: impl Into<String>) -> PyErr {
    PyErr::new::<Kind, _>(Refusal(PyErr::new::<Kind, _>(message.into())))
}

/// Puts off making the exception object until it is raised. Making it can start the garbage
/// collector, which must not happen under a log's lock, and it needs the GIL.
struct Refusal(PyErr);

impl PyErrArguments for Refusal {
    fn arguments(self, py: Python) -> Py<PyAny> {
        refused(self.0, py).into_value(py).into_any()
    }
}

/// `error`, with the mark of a refusal.
pub fn refused(error: PyErr, py: Python) -> PyErr {
    // This fails only for lack of memory, and the error is then raised without the mark.
    let _ = error.value(py).setattr("tallyboard_refusal", true);
    error
}

/// Runs core code. A panic becomes a `RuntimeError`: `except Exception` would miss PyO3's own.
#[inline(always)]
pub fn guarded<T>(work: impl FnOnce() -> tallyboard_core::Result<T>) -> PyResult<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => result.map_err(to_python),
        Err(panic) => Err(from_panic(&*panic)),
    }
}

#[cold]
fn from_panic(panic: &(dyn std::any::Any + Send)) -> PyErr {
    let message = panic.downcast_ref::<String>().map(String::as_str);
    let message = message.or(panic.downcast_ref::<&str>().copied());
    PyRuntimeError::new_err(format!(
        "a bug in tallyboard: {}",
        message.unwrap_or("panic")
    ))
}

#[cold]
pub fn to_python(error: Error) -> PyErr {
    match error {
        Error::Invalid(message) => refusal::<PyValueError>(message),
        Error::Interrupted => PyRuntimeError::new_err(error.to_string()),
        Error::OutOfMemory(_) => PyMemoryError::new_err(error.to_string()),
        Error::Io { path, source } => {
            let (reason, path) = (source.to_string(), path.into_os_string());
            let reason = reason.split(" (os error").next().unwrap_or("").to_owned();
            // Given the code, OSError picks its subclass: PermissionError and so on.
            match source.raw_os_error() {
                Some(code) if cfg!(windows) => PyOSError::new_err((0, reason, path, code)),
                Some(code) => PyOSError::new_err((code, reason, path)),
                None => PyOSError::new_err(format!("{reason}: {path:?}")),
            }
        }
    }
}
