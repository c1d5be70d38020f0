//! The loops over values. Each is written once and compiled for every instruction set.
//!
//! Another thread may write to a block while it is read, so no index is trusted because of an
//! earlier look at the same value.

mod counters;
mod float;
mod moments;
mod slots;
mod table;
mod tally;

pub(super) use counters::{Counters, pitch};
pub(super) use float::Float;
pub(super) use moments::stats;
pub(super) use tally::Tally;

/// The values that a kernel takes in one step: one AVX-512 register of float32.
const GROUP: usize = 16;
