//! Shapes and strides, reduced to the cheapest walk that meets every element.

use crate::error::{try_collect, try_with_capacity};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Axis {
    pub len: usize,
    /// In bytes.
    pub stride: isize,
}

impl Axis {
    /// Whether its elements have addresses of their own, and so have to be walked along.
    fn is_stored(self) -> bool {
        self.stride != 0 && self.len > 1
    }

    /// Whether `outer` goes on where this axis ends.
    pub fn touches(self, outer: Self) -> bool {
        self.stride.checked_mul(self.len as isize) == Some(outer.stride)
    }
}

/// Where the elements of an array lie.
///
/// Order does not matter to a histogram, so reversed axes are turned round, axes are sorted by
/// stride and joined where they touch, and broadcast axes become a multiplier.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The axes as the caller gave them.
    pub(super) given: Vec<Axis>,
    /// The axes of the walk, innermost first; never empty.
    pub(super) axes: Vec<Axis>,
    /// How many bytes above the lowest address the walk starts.
    pub(super) start: usize,
    pub(super) item_size: usize,
    pub(super) stored_len: usize,
    /// How many times each stored element occurs in the array.
    pub(crate) repeat: u64,
    pub(super) lead: usize,
    pub(super) span: usize,
}

/// How one of the given axes shows in the walk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AxisInWalk {
    pub len: usize,
    /// The walk stays at one index for this many elements. `None` if all indices share them.
    pub run: Option<usize>,
    /// Whether the walk meets the last index first.
    pub is_reversed: bool,
}

impl Layout {
    /// From a shape and strides in bytes.
    pub fn new(shape: &[usize], strides: &[isize], item_size: usize) -> Result<Self> {
        if shape.len() != strides.len() {
            return Err(Error::invalid("the array needs one stride for each axis"));
        }
        let axis = |(&len, &stride)| Axis { len, stride };
        Self::of_axes(try_collect(shape.iter().zip(strides).map(axis))?, item_size)
    }

    /// For elements that lie side by side, with the last axis innermost.
    pub fn contiguous(
        shape: impl ExactSizeIterator<Item = usize>,
        item_size: usize,
    ) -> Result<Self> {
        let mut given = try_collect(shape.map(|len| Axis { len, stride: 0 }))?;
        let mut stride = item_size;
        for axis in given.iter_mut().rev() {
            axis.stride = stride.try_into().unwrap_or(isize::MAX);
            stride = stride.saturating_mul(axis.len);
        }
        Self::of_axes(given, item_size)
    }

    /// How many bytes before the element at index zero the array's memory starts.
    pub fn lead(&self) -> usize {
        self.lead
    }

    /// The bytes from the array's lowest address to its highest.
    pub fn span(&self) -> usize {
        self.span
    }

    /// A negative `axis` counts from the end.
    pub(crate) fn axis_in_walk(&self, axis: isize) -> Result<AxisInWalk> {
        let count = self.given.len();
        let index = axis.wrapping_add(if axis < 0 { count as isize } else { 0 }) as usize;
        let Some(&chosen) = self.given.get(index) else {
            let message = format!("there is no axis {axis} in an array of {count} dimensions");
            return Err(Error::invalid(message));
        };
        let rank = |i: usize| (self.given[i].stride.unsigned_abs(), i);
        let inner = (0..count).filter(|&i| self.given[i].is_stored() && rank(i) < rank(index));
        let run = inner.fold(1, |run, i| self.given[i].len.saturating_mul(run));
        Ok(AxisInWalk {
            len: chosen.len,
            run: chosen.is_stored().then_some(run),
            is_reversed: chosen.stride < 0,
        })
    }

    fn of_axes(given: Vec<Axis>, item_size: usize) -> Result<Self> {
        let is_empty = given.iter().any(|axis| axis.len == 0);
        let mut layout = Self {
            axes: try_with_capacity(given.len().max(1))?,
            given,
            start: 0,
            item_size,
            stored_len: usize::from(!is_empty),
            repeat: 1,
            lead: 0,
            span: if is_empty { 0 } else { item_size },
        };
        if !is_empty && layout.simplify().is_none() {
            return Err(too_large());
        }
        if layout.axes.is_empty() {
            let stride = item_size as isize;
            layout.axes.push(Axis { len: 1, stride });
        }
        Ok(layout)
    }

    /// `None` if a size overflows.
    fn simplify(&mut self) -> Option<()> {
        for &axis in &self.given {
            if !axis.is_stored() {
                self.repeat = self.repeat.checked_mul(axis.len as u64)?;
                continue;
            }
            let (len, stride) = (axis.len, axis.stride.checked_abs()?);
            let reach = stride.unsigned_abs().checked_mul(len - 1)?;
            self.span = self.span.checked_add(reach)?;
            self.lead += if axis.stride < 0 { reach } else { 0 };
            self.stored_len = self.stored_len.checked_mul(len)?;
            self.axes.push(Axis { len, stride });
        }
        isize::try_from(self.span).ok()?;
        i64::try_from(self.repeat.checked_mul(self.stored_len as u64)?).ok()?;

        // Stable, so that `axis_in_walk` knows the order of equal strides.
        self.axes.sort_by_key(|axis| axis.stride);
        self.axes.dedup_by(|outer, inner| {
            let touches = inner.touches(*outer);
            if touches {
                inner.len *= outer.len;
            }
            touches
        });
        Some(())
    }
}

pub(super) fn too_large() -> Error {
    Error::invalid("the array is too large to address")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_permuted_and_reversed_array_is_one_run() {
        let layout = Layout::new(&[3, 5, 2], &[4, -24, 12], 4).unwrap();
        assert_eq!(layout.axes, [Axis { len: 30, stride: 4 }]);
        assert_eq!((layout.lead(), layout.span()), (96, 120));
    }

    #[test]
    fn a_broadcast_axis_is_a_multiplier() {
        let layout = Layout::new(&[1 << 40, 3], &[0, 8], 8).unwrap();
        assert_eq!((layout.stored_len, layout.repeat), (3, 1 << 40));
    }

    #[test]
    fn sizes_that_overflow_are_refused() {
        assert!(Layout::new(&[usize::MAX, 3], &[0, 8], 8).is_err());
        assert!(Layout::new(&[4], &[isize::MAX], 8).is_err());
    }
}
