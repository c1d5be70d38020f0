//! Counts two values with one increment.
//!
//! A CPU increments about one counter a cycle, which bounds a loop that counts values singly. Here
//! each value gets a small *code*, and two codes are the row and column of one counter in a square
//! table. The sums of the rows and columns then give each code's count.
//!
//! With few buckets, the code is the bucket. The default edges have too many, so vector code
//! estimates a value's bucket within a [`Window`], and leaves doubtful values to the exact table.

#[cfg(target_arch = "x86_64")]
mod avx512;
mod estimate;
mod estimator;
#[cfg(all(test, target_arch = "x86_64"))]
mod model;
#[cfg(all(test, target_arch = "x86_64"))]
mod proof;
mod square;
mod window;

pub(super) use estimator::Estimator;
pub(super) use square::{STEP, Square};
pub(super) use window::Window;

/// How many values of a block are looked at to choose the codes.
pub(super) const SAMPLE: usize = 64;

/// How many blocks follow one sample's choice.
pub(super) const BLOCKS_PER_SAMPLE: usize = 64;
