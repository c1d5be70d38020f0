//! `tallyboard._native`: converts arguments and errors for `tallyboard-core`, and nothing else.

mod arguments;
mod array;
mod batch;
mod dlpack;
mod errors;
mod format;
mod guards;
mod histogram;
mod image;
mod log;
mod measure;
mod memory;
mod pace;
mod plain;
mod reader;
mod settings;
mod spread;
mod statistics;
mod work;

use pyo3::prelude::*;

// A log's lock is only held together with the GIL, so `os.fork` cannot copy it while it is held.
// The locks that are taken without the GIL are only ever tried, or left behind by a child.
#[pymodule(gil_used = true)]
mod _native {
    use super::*;

    #[pymodule_export]
    use super::{
        array::Array,
        errors::TallyboardWarning,
        format::{declared_size, frame, numbered_name, seconds_of, stem_for_copies, whole_prefix},
        histogram::{Bins, Histogram, reduce, reduce_all},
        image::{png, tile},
        log::{Batch, EventLog},
        measure::{Measured, count_up_to, distances, fingerprints, measure, size_of, sizes_of},
        pace::Pace,
        plain::know_tensors,
        reader::{Audit, Columns, Merge, Numbers, Overview, Rewrite},
        settings::{configure, kernels, runtime, times_borrowed},
        spread::{power_sums, select, statistics_of},
        statistics::Statistics,
    };

    #[pymodule_export]
    const MAX_BINS: usize = tallyboard_core::histogram::MAX_BINS;

    #[pymodule_export]
    const MAX_PIXELS: usize = tallyboard_core::image::MAX_PIXELS;

    #[pymodule_export]
    const MAX_RECORD_BYTES: usize = tallyboard_core::format::record::MAX_RECORD_BYTES;

    #[pymodule_export]
    const RECORD_HEADER_BYTES: usize = tallyboard_core::format::record::HEADER;

    #[pymodule_export]
    const EVENT_FILE_MARK: &str = tallyboard_core::format::names::MARK;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        memory::require_reserve()?;
        settings::current().map(drop)
    }
}
