//! Makes Python objects whose number or size a file decides.
//!
//! PyO3's own conversions panic when memory runs out. These raise `MemoryError`.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};
use tallyboard_core::reader as core;

use crate::errors::to_python;

/// More than the small objects of any one item take. The largest is a curve of 64 floats.
const BYTES_AN_ITEM: usize = 4096;

pub fn require_room(bytes: usize) -> PyResult<()> {
    core::require_room(bytes).map_err(to_python)
}

/// Call before making the few small objects of one item.
pub fn require_room_for_item() -> PyResult<()> {
    require_room(BYTES_AN_ITEM)
}

pub fn text<'py>(py: Python<'py>, text: &str) -> PyResult<Bound<'py, PyString>> {
    PyString::from_bytes(py, text.as_bytes())
}

pub fn list<'py, T, Item: IntoPyObject<'py>>(
    py: Python<'py>,
    items: impl IntoIterator<Item = T>,
    mut convert: impl FnMut(T) -> PyResult<Item>,
) -> PyResult<Bound<'py, PyList>> {
    require_room_for_item()?;
    let list = PyList::empty(py);
    for item in items {
        require_room_for_item()?;
        list.append(convert(item)?)?;
    }
    Ok(list)
}
