//! The arguments and results of calls that take many arrays.

use pyo3::prelude::*;
use pyo3::types::PyList;
use tallyboard_core::array::ArrayView;

use crate::arguments::Any;
use crate::errors::to_python;
use crate::memory::vec_for;

/// Like `collect`, but running out of memory is an error.
pub fn collected<T>(items: impl ExactSizeIterator<Item = PyResult<T>>) -> PyResult<Vec<T>> {
    let mut all = vec_for(items.len())?;
    for item in items.take(all.capacity()) {
        all.push(item?);
    }
    Ok(all)
}

/// How many elements have to be read.
pub fn stored_len<'a>(views: impl Iterator<Item = &'a ArrayView<'a>>) -> usize {
    let lengths = views.map(ArrayView::stored_len);
    lengths.fold(0, usize::saturating_add)
}

/// A list of what `convert` makes of each result, with an exception in the place of each error.
pub fn outcomes<'py, R, T: IntoPyObject<'py>>(
    py: Python<'py>,
    results: impl IntoIterator<Item = tallyboard_core::Result<R>>,
    convert: impl Fn(R) -> PyResult<T>,
) -> PyResult<Any<'py>> {
    // `PyList::empty` panics when memory runs out.
    let outcomes = py.get_type::<PyList>().call0()?;
    let list = outcomes.cast::<PyList>()?;
    for result in results {
        match result {
            Ok(result) => list.append(convert(result)?)?,
            Err(error) => list.append(to_python(error).into_value(py))?,
        }
    }
    Ok(outcomes)
}
