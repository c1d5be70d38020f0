//! The bins that a caller asks for.

use super::DEFAULT_EDGES;
use crate::{Error, Result};

/// The most buckets in a histogram. Its record is then 64 MiB.
pub const MAX_BINS: usize = 1 << 22;

#[derive(Clone, Debug)]
pub(super) enum Kind {
    Default,
    Equal(usize),
    Histc(usize, Option<(f64, f64)>),
    Edges(Vec<f64>),
}

/// A checked rule for choosing edges.
#[derive(Clone, Debug)]
pub struct BinRule {
    pub(super) kind: Kind,
    pub(super) extent: Option<(f64, f64)>,
}

impl BinRule {
    /// TensorBoard's default edges. Finite values beyond them count in the outermost buckets.
    pub fn tensorflow() -> Self {
        Self::of(Kind::Default)
    }

    /// Equal bins over the range of the finite values, with the edges and counts of numpy.
    pub fn equal(bins: usize) -> Result<Self> {
        check_count(bins)?;
        Ok(Self::of(Kind::Equal(bins)))
    }

    /// Equal bins with the counts of `torch.histc`. If `min == max`, the data gives the range.
    pub fn histc(bins: usize, min: f64, max: f64) -> Result<Self> {
        check_count(bins)?;
        check_range(min, max)?;
        Ok(Self::of(Kind::Histc(
            bins,
            (min < max).then_some((min, max)),
        )))
    }

    /// The given edges. Buckets include their left edge, and the last also its right.
    pub fn edges(edges: Vec<f64>) -> Result<Self> {
        check_edges(&edges)?;
        Ok(if edges == DEFAULT_EDGES {
            Self::tensorflow()
        } else {
            Self::of(Kind::Edges(edges))
        })
    }

    /// Whether the edges depend on the range of the data.
    pub fn needs_extent(&self) -> bool {
        matches!(self.kind, Kind::Equal(_) | Kind::Histc(_, None)) && self.extent.is_none()
    }

    /// This rule for a part of a larger whole whose finite values run from `min` to `max`,
    /// so that all parts get the same edges.
    pub fn over(&self, min: f64, max: f64) -> Result<Self> {
        check_range(min, max)?;
        Ok(Self {
            kind: self.kind.clone(),
            extent: Some((min, max)),
        })
    }

    fn of(kind: Kind) -> Self {
        Self { kind, extent: None }
    }
}

fn check_count(bins: usize) -> Result<()> {
    match bins {
        0 => Err(Error::invalid("there must be at least one bin")),
        1..=MAX_BINS => Ok(()),
        _ => Err(Error::invalid(format!(
            "too many bins: the limit is {MAX_BINS}"
        ))),
    }
}

fn check_range(min: f64, max: f64) -> Result<()> {
    if min.is_finite() && max.is_finite() && min <= max {
        return Ok(());
    }
    let message = format!("the range [{min:?}, {max:?}] must be finite and ascending");
    Err(Error::invalid(message))
}

pub(super) fn check_edges(edges: &[f64]) -> Result<()> {
    check_count(edges.len().saturating_sub(1))?;
    if edges.is_sorted() {
        return Ok(());
    }
    Err(Error::invalid("bin edges must not decrease or be NaN"))
}
