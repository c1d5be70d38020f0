//! Reading event files. Python reads the bytes, and feeds them to a sink through a merge.

mod objects;
mod rows;
mod sinks;

use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::PyList;
use tallyboard_core::reader as core;

pub use rows::Numbers;
pub use sinks::{Audit, Columns, Overview, Rewrite};

use crate::errors::guarded;

/// The state of reading the files of one run.
#[pyclass(module = "tallyboard._native")]
pub struct Merge(core::Merge<PyBackedBytes>);

#[derive(FromPyObject)]
enum AnySink<'py> {
    Columns(PyRefMut<'py, Columns>),
    Overview(PyRefMut<'py, Overview>),
    Audit(PyRefMut<'py, Audit>),
    Rewrite(PyRefMut<'py, Rewrite>),
}

/// The fields of the core's `Wanted`.
type Wanted = (usize, u64, usize, usize);

#[pymethods]
impl Merge {
    #[new]
    fn new(by_time: bool) -> Self {
        Self(core::Merge::new(by_time))
    }

    fn extend(&mut self, files: Bound<'_, PyList>) -> PyResult<()> {
        objects::require_room(files.len() * size_of::<(PyBackedStr, u64)>())?;
        let files: Vec<(PyBackedStr, u64)> = files.extract()?;
        guarded(|| self.0.extend(&files))
    }

    fn run<'py>(
        &mut self,
        py: Python<'py>,
        sink: AnySink,
    ) -> PyResult<(Option<Wanted>, Bound<'py, PyList>)> {
        let (merge, mut damage) = (&mut self.0, Vec::new());
        let wanted = sinks::asking_python(|| match sink {
            AnySink::Columns(mut sink) => merge.run(&mut sink.0, &mut damage),
            AnySink::Overview(mut sink) => merge.run(&mut sink.0, &mut damage),
            AnySink::Audit(mut sink) => merge.run(&mut sink.0, &mut damage),
            AnySink::Rewrite(mut sink) => merge.run(&mut sink.0, &mut damage),
        })?;
        let damage = objects::list(py, damage, |damage| {
            Ok((
                damage.file,
                damage.offset,
                damage.size,
                damage.cause.to_string(),
            ))
        })?;
        Ok((wanted.map(|w| (w.file, w.offset, w.least, w.held)), damage))
    }

    fn supply(&mut self, window: PyBackedBytes, file_size: u64) -> PyResult<()> {
        guarded(|| self.0.supply(window, file_size))
    }

    #[getter]
    fn has_records(&self) -> bool {
        self.0.has_records()
    }

    fn torn_tails<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        objects::list(py, self.0.torn_tails(), Ok)
    }
}
