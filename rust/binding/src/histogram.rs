//! Bin rules, histograms, and the calls that make one from the other.

use std::num::NonZero;

use bytemuck::Pod;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use tallyboard_core::histogram::{self as core, BinRule, Formula};

use crate::arguments::{Any, numbers};
use crate::array::{self, Array};
use crate::batch::{collected, outcomes, stored_len};
use crate::errors::guarded;
use crate::memory::vec_for;
use crate::statistics::Statistics;
use crate::work::interruptible;

/// A rule for choosing edges.
#[pyclass(frozen, module = "tallyboard._native")]
pub struct Bins(pub BinRule);

#[pymethods]
impl Bins {
    #[staticmethod]
    fn tensorflow() -> Self {
        Self(BinRule::tensorflow())
    }

    #[staticmethod]
    fn equal(bins: usize) -> PyResult<Self> {
        guarded(|| BinRule::equal(bins)).map(Self)
    }

    #[staticmethod]
    fn histc(bins: usize, min: f64, max: f64) -> PyResult<Self> {
        guarded(|| BinRule::histc(bins, min, max)).map(Self)
    }

    #[staticmethod]
    fn edges(edges: &[u8]) -> PyResult<Self> {
        let edges = numbers(edges)?;
        guarded(|| BinRule::edges(edges)).map(Self)
    }

    #[staticmethod]
    fn default_edges() -> Vec<f64> {
        core::DEFAULT_EDGES.to_vec()
    }

    #[getter]
    fn needs_extent(&self) -> bool {
        self.0.needs_extent()
    }

    fn over(&self, min: f64, max: f64) -> PyResult<Self> {
        guarded(|| self.0.over(min, max)).map(Self)
    }

    fn plan<'py>(&self, dtype: &Any<'py>) -> PyResult<(Bound<'py, PyBytes>, &'static str)> {
        let kind = array::kind(dtype)?;
        let (edges, formula) = guarded(|| core::plan(&self.0, kind.element()))?;
        let formula = match formula {
            Formula::Search => "search",
            Formula::OpenEnded => "open-ended",
            Formula::Float32 => "float32",
            Formula::Float64 => "float64",
        };
        Ok((to_bytes(dtype.py(), &edges)?, formula))
    }
}

/// All edges and counts, with the statistics.
#[pyclass(frozen, module = "tallyboard._native")]
pub struct Histogram(pub core::Histogram);

#[pymethods]
impl Histogram {
    #[new]
    fn new(edges: &[u8], counts: &[u8], stats: &Statistics) -> PyResult<Self> {
        let (edges, counts) = (numbers(edges)?, numbers(counts)?);
        guarded(|| core::Histogram::new(edges, counts, stats.0)).map(Self)
    }

    #[getter]
    fn edges<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        to_bytes(py, self.0.edges())
    }

    #[getter]
    fn counts<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        PyBytes::new_with(py, self.0.counts().len() * size_of::<u64>(), |bytes| {
            for (place, count) in bytes.as_chunks_mut().0.iter_mut().zip(self.0.counts()) {
                *place = count.to_ne_bytes();
            }
            Ok(())
        })
    }

    #[getter]
    fn stats(&self) -> Statistics {
        Statistics(*self.0.stats())
    }

    /// As bytes, because PyO3 panics if it has no memory for a list.
    fn trimmed<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyBytes>, Bound<'py, PyBytes>)> {
        let Some((limits, counts)) = self.0.trimmed() else {
            return Ok((to_bytes(py, &[0_u8; 0])?, to_bytes(py, &[0_u8; 0])?));
        };
        let mut listed = vec_for(counts.len())?;
        listed.extend(counts);
        Ok((to_bytes(py, limits)?, to_bytes(py, &listed)?))
    }

    #[getter]
    fn buckets(&self) -> usize {
        self.0.counts().len()
    }

    fn merged(&self, other: &Self) -> PyResult<Self> {
        guarded(|| self.0.merged(&other.0)).map(Self)
    }

    fn coarsened(&self, max_bins: NonZero<usize>) -> PyResult<Self> {
        guarded(|| self.0.coarsened(max_bins)).map(Self)
    }
}

fn to_bytes<'py>(py: Python<'py>, items: &[impl Pod]) -> PyResult<Bound<'py, PyBytes>> {
    // `PyBytes::new` panics when memory runs out.
    PyBytes::new_with(py, size_of_val(items), |bytes| {
        bytes.copy_from_slice(bytemuck::cast_slice(items));
        Ok(())
    })
}

/// The histogram of one array.
#[pyfunction]
pub fn reduce(py: Python, array: &Array, bins: &Bins) -> PyResult<Histogram> {
    let view = array.view()?;
    interruptible(py, view.stored_len(), |runtime, stop| {
        core::histogram(&view, &bins.0, runtime, stop).map(Histogram)
    })
}

/// The histogram of each array, or in its place the refusal that [`reduce`] would raise.
#[pyfunction]
pub fn reduce_all<'py>(jobs: &Bound<'py, PyList>) -> PyResult<Any<'py>> {
    let owners: Vec<(Py<Array>, Py<Bins>)> = collected(jobs.iter().map(|job| job.extract()))?;
    let views = owners
        .iter()
        .map(|(array, bins)| Ok((array.get().view()?, &bins.get().0)));
    let (py, views) = (jobs.py(), collected(views)?);
    let len = stored_len(views.iter().map(|(view, _)| view));
    let results = interruptible(py, len, |runtime, stop| {
        core::histograms(&views, runtime, stop)
    })?;
    outcomes(py, results, |histogram| Ok(Histogram(histogram)))
}
