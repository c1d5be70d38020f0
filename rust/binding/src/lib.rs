//! `tallyboard._native`: converts arguments and errors for `tallyboard-core`, and nothing else.

mod arguments;
mod array;
mod dlpack;
mod errors;
mod histogram;
mod image;
mod log;
mod settings;

use pyo3::prelude::*;

// The GIL is what keeps a fork from happening while a thread holds one of the native locks.
#[pymodule(gil_used = true)]
mod _native {
    use super::*;

    #[pymodule_export]
    use super::{
        array::Array,
        errors::TallyboardWarning,
        histogram::{Bins, Histogram, reduce, reduce_all},
        image::{png, tile},
        log::{Batch, EventLog, frame},
        settings::{configure, kernels, runtime},
    };

    #[pymodule_export]
    const MAX_BINS: usize = tallyboard_core::histogram::MAX_BINS;

    #[pymodule_export]
    const MAX_PIXELS: usize = tallyboard_core::image::MAX_PIXELS;

    #[pymodule_export]
    const MAX_RECORD_BYTES: usize = tallyboard_core::record::MAX_RECORD_BYTES;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        settings::current().map(drop)
    }
}
