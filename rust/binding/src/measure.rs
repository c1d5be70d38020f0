//! What the Monitor measures.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use tallyboard_core::histogram::{self as core, Fingerprint, Request, Size};

use crate::arguments::Any;
use crate::array::Array;
use crate::batch::{collected, outcomes, stored_len};
use crate::histogram::{Bins, Histogram};
use crate::image::to_bytes;
use crate::statistics::Statistics;
use crate::work::interruptible;

/// The statistics of an array, and the other measures that were asked for.
#[pyclass(frozen, get_all, module = "tallyboard._native")]
pub struct Measured {
    stats: Py<Statistics>,
    histogram: Option<Py<Histogram>>,
    magnitudes: Option<[u64; 6]>,
    channels: Option<(usize, f64, f64, usize)>,
    fingerprint: Option<Py<PyBytes>>,
    peaks: Option<Py<PyBytes>>,
}

impl Measured {
    fn new(py: Python, found: core::Measured) -> PyResult<Self> {
        let histogram = found.histogram.map(|each| Py::new(py, Histogram(each)));
        let fingerprint = found.fingerprint.map(|each| packed(py, &each));
        let channels = found.channels.as_ref();
        let peaks = channels.map(|of| to_bytes(py, bytemuck::cast_slice(&of.peaks)));
        Ok(Self {
            peaks: peaks.transpose()?.map(Bound::unbind),
            stats: Py::new(py, Statistics(found.stats))?,
            histogram: histogram.transpose()?,
            magnitudes: found.magnitudes,
            channels: found
                .channels
                .map(|of| (of.alive, of.highest, of.top_tenth, of.highest_index)),
            fingerprint: fingerprint.transpose()?,
        })
    }
}

/// The checksum and the count as uint64, then the squares and the sketch as float64.
fn packed(py: Python, found: &Fingerprint) -> PyResult<Py<PyBytes>> {
    let mut words = [0; 3 + core::SKETCH_LENGTH];
    words[..3].copy_from_slice(&[found.checksum, found.not_finite, found.squares.to_bits()]);
    words[3..].copy_from_slice(&found.sketch.map(f64::to_bits));
    Ok(to_bytes(py, bytemuck::cast_slice(&words))?.unbind())
}

/// An array, its bins, whether to count magnitudes, and the channel axis.
type Job = (Py<Array>, Option<Py<Bins>>, bool, Option<isize>);

/// The measures of each array, or in their place the reason for refusing it.
#[pyfunction]
#[pyo3(signature = (jobs, fingerprints = false))]
pub fn measure<'py>(jobs: &Bound<'py, PyList>, fingerprints: bool) -> PyResult<Any<'py>> {
    let owners: Vec<Job> = collected(jobs.iter().map(|job| job.extract()))?;
    let views = owners.iter().map(|(array, bins, magnitudes, axis)| {
        let request = Request {
            rule: bins.as_ref().map(|bins| &bins.get().0),
            magnitudes: *magnitudes,
            channel_axis: *axis,
            fingerprint: fingerprints,
        };
        Ok((array.get().view()?, request))
    });
    let (py, views) = (jobs.py(), collected(views)?);
    let len = stored_len(views.iter().map(|(view, _)| view));
    let results = interruptible(py, len, |runtime, stop| {
        core::measure(&views, runtime, stop)
    })?;
    outcomes(py, results, |found| Measured::new(py, found))
}

/// The fingerprint of each array, whose first element has the given position in a whole.
#[pyfunction]
pub fn fingerprints<'py>(jobs: &Bound<'py, PyList>) -> PyResult<Any<'py>> {
    let owners: Vec<(Py<Array>, u64)> = collected(jobs.iter().map(|job| job.extract()))?;
    let views = owners
        .iter()
        .map(|(array, start)| Ok((array.get().view()?, *start)));
    let (py, views) = (jobs.py(), collected(views)?);
    let counts = views.iter().map(|(view, _)| view.element_count());
    let len = counts.fold(0, u64::saturating_add).try_into();
    let results = interruptible(py, len.unwrap_or(usize::MAX), |runtime, stop| {
        core::fingerprints(&views, runtime, stop)
    })?;
    outcomes(py, results, |found| packed(py, &found))
}

/// The 2-norm of each pair's difference and how many values differ, or the reason for refusing it.
#[pyfunction]
pub fn distances<'py>(pairs: &Bound<'py, PyList>) -> PyResult<Any<'py>> {
    let owners: Vec<(Py<Array>, Py<Array>)> = collected(pairs.iter().map(|pair| pair.extract()))?;
    let views = owners
        .iter()
        .map(|(one, other)| Ok([one.get().view()?, other.get().view()?]));
    let (py, views) = (pairs.py(), collected(views)?);
    let results = interruptible(py, stored_len(views.iter().flatten()), |runtime, stop| {
        core::distances(&views, runtime, stop)
    })?;
    outcomes(py, results, |each| Ok((each.squares.sqrt(), each.unequal)))
}

/// The largest magnitude and the 2-norm, which NaN and infinity spoil, and the number of values.
#[pyfunction]
pub fn size_of(py: Python, array: &Array) -> PyResult<(f64, f64, u64)> {
    let view = array.view()?;
    interruptible(py, view.stored_len(), |runtime, stop| {
        core::size(&view, runtime, stop).map(with_norm)
    })
}

/// [`size_of`] for each array.
#[pyfunction]
pub fn sizes_of<'py>(arrays: &Bound<'py, PyList>) -> PyResult<Any<'py>> {
    let owners: Vec<Py<Array>> = collected(arrays.iter().map(|array| Ok(array.extract()?)))?;
    let views = collected(owners.iter().map(|array| array.get().view()))?;
    let py = arrays.py();
    let sizes = interruptible(py, stored_len(views.iter()), |runtime, stop| {
        core::sizes(&views, runtime, stop)
    })?;
    outcomes(py, sizes.into_iter().map(Ok), |size| Ok(with_norm(size)))
}

fn with_norm(size: Size) -> (f64, f64, u64) {
    (size.largest, size.squares.sqrt(), size.count)
}

/// For each limit, the number of values whose magnitude is at most that.
#[pyfunction]
pub fn count_up_to(py: Python, array: &Array, limits: [f64; 6]) -> PyResult<[u64; 6]> {
    let view = array.view()?;
    interruptible(py, view.stored_len(), |runtime, stop| {
        core::count_up_to(&view, limits, runtime, stop)
    })
}
