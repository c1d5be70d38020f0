//! Rows as Python objects. Columns of numbers are handed over without a copy.

use std::any::Any;
use std::ffi::c_int;
use std::sync::atomic::{AtomicPtr, Ordering};

use bytemuck::Pod;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, ffi};
use tallyboard_core::format::hparams::{self, Json};
use tallyboard_core::reader::{Point, Rows};

use super::objects;
use crate::histogram::Histogram;
use crate::image::to_bytes;

/// The memory of a vector, as a writable buffer of bytes.
#[pyclass(frozen, module = "tallyboard._native")]
pub struct Numbers {
    start: AtomicPtr<u8>,
    size: usize,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Numbers {
    pub(super) fn of<T: Pod + Send + Sync>(mut numbers: Vec<T>) -> Self {
        numbers.shrink_to_fit();
        Self {
            size: size_of_val(&numbers[..]),
            start: AtomicPtr::new(numbers.as_mut_ptr().cast()),
            _owner: Box::new(numbers),
        }
    }
}

#[pymethods]
impl Numbers {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (start, size) = (this.get().start.load(Ordering::Relaxed), this.get().size);
        // SAFETY: Python passes a view to fill. The view holds a reference to this object, whose
        // vector is never touched again before it is dropped. Any bytes are valid `Pod` numbers.
        let status = unsafe {
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), start.cast(), size as isize, 0, flags)
        };
        match status {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

pub fn to_python(py: Python<'_>, rows: Rows) -> PyResult<Bound<'_, PyTuple>> {
    let names = objects::list(py, rows.names, |name| objects::text(py, &name))?;
    let points = objects::list(py, rows.points, |point| match point {
        Point::Histogram(histogram) => Histogram(*histogram).into_bound_py_any(py),
        Point::Buckets(buckets) => Numbers::of(buckets).into_bound_py_any(py),
        Point::Bytes(bytes) => Ok(to_bytes(py, &bytes)?.into_any()),
        Point::Text(text) => lossy_text(py, &text).map(Bound::into_any),
        Point::Hparams(members) => of_json(py, Json::Struct(&members)),
    })?;
    let (tags, steps) = (Numbers::of(rows.tags), Numbers::of(rows.steps));
    let (times, numbers) = (Numbers::of(rows.times), Numbers::of(rows.numbers));
    (names, tags, steps, times, numbers, points).into_pyobject(py)
}

/// Bytes that are not UTF-8 are replaced.
fn lossy_text<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyString>> {
    match str::from_utf8(bytes) {
        Ok(text) => objects::text(py, text),
        Err(_) => {
            PyString::from_encoded_object(to_bytes(py, bytes)?.as_any(), None, Some(c"replace"))
        }
    }
}

/// The core has checked that `value` is well-formed.
fn of_json<'py>(py: Python<'py>, value: Json) -> PyResult<Bound<'py, PyAny>> {
    Ok(match value {
        Json::Null => py.None().into_bound(py),
        Json::Number(number) => number.into_bound_py_any(py)?,
        Json::Text(text) => objects::text(py, text)?.into_any(),
        Json::Bool(truth) => truth.into_bound_py_any(py)?,
        Json::Struct(members) => {
            let dict = PyDict::new(py);
            for (name, value) in hparams::members(members).flatten() {
                objects::require_room_for_item()?;
                dict.set_item(objects::text(py, name)?, of_json(py, value)?)?;
            }
            dict.into_any()
        }
        Json::List(items) => {
            let items = hparams::items(items).flatten();
            objects::list(py, items, |item| of_json(py, item))?.into_any()
        }
    })
}
