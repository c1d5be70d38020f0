//! Tags, steps and times, taken as loosely as the original writers take them.

use std::time::SystemTime;

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyString};

use crate::errors::{refusal, refused};

pub type Any<'py> = Bound<'py, PyAny>;

pub fn tag(tag: &Any) -> PyResult<String> {
    let invalid = || refusal::<PyValueError>("the tag is not valid Unicode");
    if let Ok(text) = tag.cast::<PyString>() {
        Ok(text.to_str().map_err(|_| invalid())?.to_owned())
    } else if let Ok(bytes) = tag.cast::<PyBytes>() {
        String::from_utf8(bytes.as_bytes().to_vec()).map_err(|_| invalid())
    } else if tag.is_none() {
        Ok(String::new())
    } else {
        let message = format!("a tag must be a str, not {}", tag.get_type().name()?);
        Err(refusal::<PyTypeError>(message))
    }
}

pub fn step(step: &Any) -> PyResult<i64> {
    if step.is_none() {
        return Ok(0);
    }
    let fitted = if step.is_instance_of::<PyInt>() {
        step.extract()
    } else {
        let py = step.py();
        let whole = py.get_type::<PyInt>().call1((step,));
        whole
            .map_err(|error| about("global_step", error, py))?
            .extract()
    };
    fitted.map_err(|_| refusal::<PyValueError>("global_step does not fit in 64 bits"))
}

#[inline]
pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs_f64()
}

pub fn wall_time(time: &Any) -> PyResult<f64> {
    if time.is_none() {
        return Ok(now());
    }
    time.extract()
        .map_err(|error| about("walltime", error, time.py()))
}

/// The numbers in native bytes. There can be millions, so a failed allocation must not abort.
pub fn numbers<T: bytemuck::Pod>(bytes: &[u8]) -> PyResult<Vec<T>> {
    let items = bytes.chunks_exact(size_of::<T>());
    let mut numbers = crate::memory::vec_for(items.len())?;
    numbers.extend(items.map(bytemuck::pod_read_unaligned::<T>));
    Ok(numbers)
}

/// Says which argument could not be converted. An error from the argument's own code, or from a
/// signal handler, is not ours to change.
fn about(argument: &str, error: PyErr, py: Python) -> PyErr {
    let kind = error.get_type(py);
    let conversions = [
        py.get_type::<PyTypeError>(),
        py.get_type::<PyValueError>(),
        py.get_type::<PyOverflowError>(),
    ];
    if error.traceback(py).is_some() || !conversions.iter().any(|known| known.is(&kind)) {
        return error;
    }
    let message = format!("{argument}: {}", error.value(py));
    refused(PyErr::from_type(kind, message), py)
}
