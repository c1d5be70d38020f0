//! Reduces arrays to [`Histogram`]s and other measures.

mod batch;
mod binning;
mod channels;
mod counts;
mod default_edges;
mod extras;
mod fingerprint;
mod floats;
mod kernels;
mod magnitudes;
mod norms;
mod parallel;
mod patterns;
mod reduce;
mod rule;
mod scan;
mod spread;
mod stats;
mod threads;
mod value;

pub use binning::{Formula, plan};
pub use channels::Channels;
pub use default_edges::DEFAULT_EDGES;
pub use fingerprint::{Fingerprint, SKETCH_LENGTH};
pub use magnitudes::count_up_to;
pub use norms::{Distance, Size, distances, size, sizes};
pub use parallel::Stop;
pub use reduce::{Measured, Request, fingerprints, histogram, histograms, measure};
pub use rule::{BinRule, MAX_BINS};
pub use spread::{Selection, power_sums, select, statistics};
pub use stats::Stats;
pub use threads::times_borrowed;
pub use value::Histogram;
