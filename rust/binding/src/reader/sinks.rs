//! What the records of a run are fed to.

use std::cell::Cell;
use std::num::NonZero;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyList, PyTuple};
use tallyboard_core::Error;
use tallyboard_core::reader::{self as core, Choose, Edit, Kind};

use super::objects::{self, list, text};
use super::rows::{self, Numbers};
use crate::errors::guarded;
use crate::memory;

thread_local! {
    /// What a function that was asked about a tag has raised, on its way through the core.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs core code that may call the result of [`choosing`].
pub fn asking_python<T>(work: impl FnOnce() -> tallyboard_core::Result<T>) -> PyResult<T> {
    memory::require_reserve()?;
    guarded(work).map_err(|error| RAISED.take().unwrap_or(error))
}

fn choosing<T: 'static>(
    function: Py<PyAny>,
    convert: fn(Bound<PyAny>) -> PyResult<T>,
) -> Choose<T> {
    Box::new(move |tag| {
        let ask = |py: Python| {
            objects::require_room_for_item()?;
            convert(function.bind(py).call1((text(py, tag)?,))?)
        };
        Python::attach(ask).map_err(|error| {
            RAISED.set(Some(error));
            Error::Interrupted
        })
    })
}

/// For each tag: its name, how many values are superseded, how many are unusable, and why.
fn left_out(py: Python<'_>, all: Vec<core::LeftOut>) -> PyResult<Bound<'_, PyList>> {
    list(py, all, |values| {
        let (unusable, reason) = values.unusable.map_or((0, ""), |(n, why)| (n, why.0));
        Ok((text(py, &values.tag)?, values.superseded, unusable, reason))
    })
}

/// Collects the points of one kind.
#[pyclass(module = "tallyboard._native")]
pub struct Columns(pub core::Columns);

#[pymethods]
impl Columns {
    #[new]
    fn new(kind: &str, wanted: Py<PyAny>, superseded: bool) -> Self {
        let wanted = choosing(wanted, |answer| answer.is_truthy());
        Self(core::Columns::new(Kind::named(kind), wanted, superseded))
    }

    fn end_run<'py>(&mut self, py: Python<'py>) -> PyResult<(usize, Bound<'py, PyList>)> {
        let (rows, values) = guarded(|| self.0.end_run())?;
        Ok((rows, left_out(py, values)?))
    }

    fn take_rows<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        rows::to_python(py, self.0.take_rows())
    }
}

/// Keeps a few figures for each tag.
#[pyclass(module = "tallyboard._native")]
#[derive(Default)]
pub struct Overview(pub core::Overview);

#[pymethods]
impl Overview {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn end_pass(&mut self) -> PyResult<bool> {
        guarded(|| self.0.end_pass())
    }

    fn left_out<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        left_out(py, guarded(|| self.0.left_out())?)
    }

    fn lines<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        list(py, self.0.lines(), |(tag, kind, line)| {
            let (tag, step, value) = (text(py, tag)?, line.last_step, line.last_value);
            let curve = Vec::from_iter(line.curve());
            Ok((tag, kind.name(), line.count, step, value, line.bytes, curve))
        })
    }
}

/// Looks for what TensorBoard handles badly.
#[pyclass(module = "tallyboard._native")]
#[derive(Default)]
pub struct Audit(pub core::Audit);

#[pymethods]
impl Audit {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn end_pass(&mut self) -> PyResult<bool> {
        guarded(|| self.0.end_pass())
    }

    fn left_out<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        left_out(py, guarded(|| self.0.left_out())?)
    }

    fn files<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        list(py, self.0.files(), |file| {
            Ok((
                file.records,
                file.has_version,
                file.nan_times,
                file.infinite_times,
            ))
        })
    }

    fn spans<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        list(py, self.0.spans(), Ok)
    }

    fn problems<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        list(py, self.0.problems(), |(problem, tag, count)| {
            Ok((format!("{problem:?}"), text(py, tag)?, count))
        })
    }

    fn would_lose_most(&self) -> bool {
        self.0.would_lose_most()
    }

    fn experiment_columns<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyList>>> {
        let listed = |names: &[String]| list(py, names, |name| text(py, name));
        self.0.experiment_columns().map(listed).transpose()
    }
}

/// Makes one file of a run, in several passes.
#[pyclass(module = "tallyboard._native")]
pub struct Rewrite(pub core::Rewrite);

#[pymethods]
impl Rewrite {
    #[new]
    fn new(edit: Py<PyAny>, superseded: bool) -> Self {
        let edit = choosing(edit, |answer| {
            let Some((name, every)) = answer.extract::<Option<(PyBackedStr, NonZero<u64>)>>()?
            else {
                return Ok(None);
            };
            objects::require_room(name.len())?;
            let name = String::from(&*name);
            Ok(Some(Edit { name, every }))
        });
        Self(core::Rewrite::new(edit, superseded))
    }

    fn end_pass(&mut self) -> PyResult<bool> {
        guarded(|| self.0.end_pass())
    }

    fn take_output(&mut self) -> Numbers {
        Numbers::of(self.0.take_output())
    }

    fn outcome<'py>(&self, py: Python<'py>) -> PyResult<(u64, u64, Bound<'py, PyList>)> {
        let (tally, values) = guarded(|| self.0.outcome())?;
        Ok((tally.kept, tally.dropped, left_out(py, values)?))
    }
}
