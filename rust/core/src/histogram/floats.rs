//! Reads an array of any element type as blocks of floats that hold its values.

use std::ops::Range;

use fearless_simd::{Level, dispatch};
use half::slice::HalfFloatSliceExt;

use super::kernels::{Float, block_in_place};
use crate::array::{ArrayView, BLOCK, Element, Word};

/// At most [`BLOCK`] values, or [`block_in_place`] float32 values.
#[derive(Clone, Copy)]
pub(super) enum Floats<'a> {
    F32(&'a [f32]),
    F64(&'a [f64]),
}

impl Floats<'_> {
    pub fn len(self) -> usize {
        match self {
            Self::F32(block) => block.len(),
            Self::F64(block) => block.len(),
        }
    }
}

/// Whether elements of this type come as [`Floats::F32`].
pub(super) fn are_single(element: Element) -> bool {
    element == Element::F32 || element.size() <= 2
}

/// Gives `visit` the stored elements of `range`.
pub(super) fn for_each(
    view: &ArrayView,
    range: Range<usize>,
    level: Level,
    visit: &mut dyn FnMut(Floats),
) {
    macro_rules! mapped {
        ($kind:ident, $value:expr) => {
            converted(view, range, &mut |floats| visit(Floats::$kind(floats)), |words, floats| {
                dispatch!(level, _simd => for (float, &word) in floats.iter_mut().zip(words) {
                    *float = $value(word);
                });
            })
        };
    }
    match view.element {
        Element::F32 => {
            view.for_each_long_block(range, block_in_place(level), &mut |words: &[u32]| {
                visit(Floats::F32(bytemuck::cast_slice(words)));
            })
        }
        Element::F64 => view.for_each_block(range, &mut |words: &[u64]| {
            visit(Floats::F64(bytemuck::cast_slice(words)));
        }),
        Element::F16 => converted(
            view,
            range,
            &mut |floats| visit(Floats::F32(floats)),
            |words, floats| {
                bytemuck::cast_slice::<u16, half::f16>(words).convert_to_f32_slice(floats)
            },
        ),
        // Each arm names its type again, so that the conversion is compiled without a branch.
        Element::Bf16 => mapped!(F32, |bits| Element::Bf16.narrow_value(bits)),
        Element::I16 => mapped!(F32, |bits| Element::I16.narrow_value(bits)),
        Element::U16 => mapped!(F32, |bits| Element::U16.narrow_value(bits)),
        Element::I32 => mapped!(F64, |bits: u32| f64::from(bits as i32)),
        Element::U32 => mapped!(F64, |bits: u32| f64::from(bits)),
        Element::I64 => mapped!(F64, |bits: u64| bits as i64 as f64),
        Element::U64 => mapped!(F64, |bits: u64| bits as f64),
        element @ (Element::I8 | Element::U8 | Element::Bool | Element::Coded(_)) => {
            mapped!(F32, |bits: u8| element.narrow_value(bits.into()));
        }
    }
}

/// Not inlined, so that float32 and float64 do not touch the stack pages of its buffer.
#[inline(never)]
fn converted<W: Word, T: Float>(
    view: &ArrayView,
    range: Range<usize>,
    visit: &mut dyn FnMut(&[T]),
    convert: impl Fn(&[W], &mut [T]),
) {
    let mut buffer = [T::NAN; BLOCK];
    view.for_each_block(range, &mut |words| {
        let floats = &mut buffer[..words.len()];
        convert(words, floats);
        visit(floats);
    });
}
