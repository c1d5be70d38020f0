//! Rows as Python objects. Columns of numbers are handed over without a copy.

use std::any::Any;
use std::ffi::c_int;
use std::sync::atomic::{AtomicPtr, Ordering};

use bytemuck::Pod;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, ffi};
use tallyboard_core::format::hparams::{Json, JsonKind, Struct};
use tallyboard_core::reader::{Point, Rows};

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
    fn of<T: Pod + Send + Sync>(mut numbers: Vec<T>) -> Self {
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
    let points = PyList::empty(py);
    for point in rows.points {
        points.append(match point {
            Point::Histogram(histogram) => Histogram(*histogram).into_bound_py_any(py)?,
            Point::Buckets(buckets) => Numbers::of(buckets).into_bound_py_any(py)?,
            Point::Bytes(file) => to_bytes(py, &file)?.into_any(),
            Point::Text(text) => PyString::from_bytes(py, text.as_bytes())?.into_any(),
            Point::Hparams(hparams) => of_struct(py, hparams)?,
        })?;
    }
    let (tags, steps) = (Numbers::of(rows.tags), Numbers::of(rows.steps));
    let (times, numbers) = (Numbers::of(rows.times), Numbers::of(rows.numbers));
    (
        rows.names,
        tags,
        steps,
        times,
        numbers,
        points,
        rows.superseded,
    )
        .into_pyobject(py)
}

fn of_struct(py: Python<'_>, all: Struct) -> PyResult<Bound<'_, PyAny>> {
    let dict = PyDict::new(py);
    for (name, value) in all.fields {
        dict.set_item(name, of_json(py, value)?)?;
    }
    Ok(dict.into_any())
}

fn of_json(py: Python<'_>, value: Json) -> PyResult<Bound<'_, PyAny>> {
    match value.kind {
        None => Ok(py.None().into_bound(py)),
        Some(JsonKind::Number(number)) => number.into_bound_py_any(py),
        Some(JsonKind::Text(text)) => text.into_bound_py_any(py),
        Some(JsonKind::Bool(truth)) => truth.into_bound_py_any(py),
        Some(JsonKind::Struct(fields)) => of_struct(py, fields),
        Some(JsonKind::List(list)) => {
            let items = list.values.into_iter().map(|item| of_json(py, item));
            items.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
    }
}
