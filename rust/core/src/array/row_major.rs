//! Walks an array in the order of its indices, whatever its strides.

use std::borrow::Cow;

use super::layout::{Axis, too_large};
use super::{ArrayView, Layout};
use crate::Result;
use crate::error::try_with_capacity;

impl ArrayView<'_> {
    /// A view whose walk meets every element, repeated ones too, with the last axis innermost.
    pub(crate) fn row_major(&self) -> Result<Self> {
        let layout = &*self.layout;
        if self.is_row_major() {
            return Ok(self.clone());
        }
        let mut axes: Vec<Axis> = try_with_capacity(layout.given.len())?;
        for &axis in layout.given.iter().rev().filter(|axis| axis.len > 1) {
            match axes.last_mut() {
                Some(inner) if inner.touches(axis) => inner.len *= axis.len,
                _ => axes.push(axis),
            }
        }
        Ok(Self {
            layout: Cow::Owned(Layout {
                axes,
                start: layout.lead,
                stored_len: self.element_count().try_into().map_err(|_| too_large())?,
                repeat: 1,
                given: layout.given.clone(),
                ..*layout
            }),
            ..*self
        })
    }

    /// Whether the cheapest walk is already in that order.
    pub(crate) fn is_row_major(&self) -> bool {
        let walked = self.layout.given.iter().filter(|axis| axis.len > 1);
        let strides = walked.map(|axis| axis.stride).chain([0]);
        self.stored_len() == 0 || strides.is_sorted_by(|outer, inner| outer > inner)
    }

    /// How many elements there are, with those that broadcasting repeats.
    pub fn element_count(&self) -> u64 {
        self.stored_len() as u64 * self.layout.repeat
    }
}
