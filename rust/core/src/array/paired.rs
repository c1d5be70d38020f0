//! Walks two arrays of one shape in step, whatever their strides.

use std::borrow::Cow;

use super::layout::{Axis, too_large};
use super::{ArrayView, Layout};
use crate::error::try_with_capacity;
use crate::{Error, Result};

/// Views of both arrays whose stored elements correspond one to one. The walk follows the first
/// array's memory.
pub(crate) fn in_step<'a>(views: [&ArrayView<'a>; 2]) -> Result<[ArrayView<'a>; 2]> {
    let [first, second] = views.map(|view| &*view.layout);
    let shape = |layout: &Layout| layout.given.iter().map(|axis| axis.len).collect::<Vec<_>>();
    if shape(first) != shape(second) {
        let message = format!(
            "the shapes {:?} and {:?} differ",
            shape(first),
            shape(second)
        );
        return Err(Error::invalid(message));
    }
    if first.stored_len == 0 {
        return Ok(views.map(ArrayView::clone));
    }

    let mut pairs = try_with_capacity(first.given.len() + 1)?;
    let (mut starts, mut stored_len, mut repeat) = ([first.lead, second.lead], 1_usize, 1);
    for (&one, &other) in first.given.iter().zip(&second.given) {
        let mut pair = [one, other];
        if one.len == 1 || (one.stride, other.stride) == (0, 0) {
            repeat *= one.len as u64;
            continue;
        }
        if one.stride < 0 {
            for (axis, start) in pair.iter_mut().zip(&mut starts) {
                *start = start.wrapping_add_signed(axis.stride * (axis.len - 1) as isize);
                axis.stride = -axis.stride;
            }
        }
        stored_len = stored_len.checked_mul(one.len).ok_or_else(too_large)?;
        pairs.push(pair);
    }
    pairs.sort_unstable_by_key(|[one, _]| one.stride);
    pairs.dedup_by(|outer, inner| {
        let touch = inner[0].touches(outer[0]) && inner[1].touches(outer[1]);
        if touch {
            inner.iter_mut().for_each(|axis| axis.len *= outer[0].len);
        }
        touch
    });
    if pairs.is_empty() {
        pairs.push([Axis { len: 1, stride: 0 }; 2]);
    }

    Ok([0, 1].map(|side| ArrayView {
        layout: Cow::Owned(Layout {
            axes: pairs.iter().map(|pair| pair[side]).collect(),
            start: starts[side],
            stored_len,
            repeat,
            given: views[side].layout.given.clone(),
            ..*views[side].layout
        }),
        ..*views[side]
    }))
}
