//! Borrowed n-dimensional arrays of any element type, layout, alignment and byte order.

mod blocks;
mod layout;
mod paired;
mod row_major;

use std::borrow::Cow;

pub(crate) use blocks::{BLOCK, LONG_BLOCK, Word};
pub(crate) use layout::AxisInWalk;
pub use layout::Layout;
pub(crate) use paired::in_step;

use crate::{Error, Result};

/// How the bytes of one element are read.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "the variants are Rust's own type names")]
pub enum Element<'a> {
    F64,
    F32,
    F16,
    Bf16,
    I64,
    U64,
    I32,
    U32,
    I16,
    U16,
    I8,
    U8,
    Bool,
    /// One byte that stands for the table's value. This covers every float8 format.
    Coded(&'a [f32; 256]),
}

impl Element<'_> {
    /// The size of one element in bytes.
    pub fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 | Self::U64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::I8 | Self::U8 | Self::Bool | Self::Coded(_) => 1,
        }
    }

    /// Unlike `==`, this holds for two tables with NaN in the same places.
    pub(crate) fn is_same_as(self, other: Element) -> bool {
        match (self, other) {
            (Self::Coded(one), Element::Coded(other)) => {
                bytemuck::bytes_of(one) == bytemuck::bytes_of(other)
            }
            _ => self == other,
        }
    }

    /// The value of an element of one or two bytes, which a float32 always holds exactly.
    #[inline(always)]
    pub fn narrow_value(self, bits: u16) -> f32 {
        match self {
            Self::F16 => half::f16::from_bits(bits).to_f32(),
            Self::Bf16 => f32::from_bits(u32::from(bits) << 16),
            Self::I16 => f32::from(bits as i16),
            Self::I8 => f32::from(bits as i8),
            Self::Bool => f32::from(bits != 0),
            Self::Coded(table) => table[usize::from(bits as u8)],
            _ => f32::from(bits),
        }
    }
}

/// The elements of an array, in no particular order.
#[derive(Clone, Debug)]
pub struct ArrayView<'a> {
    bytes: &'a [u8],
    pub(crate) layout: Cow<'a, Layout>,
    pub(crate) element: Element<'a>,
    swapped: bool,
}

impl<'a> ArrayView<'a> {
    /// Views `bytes`, which run from the array's lowest address over [`Layout::span`].
    /// `swapped` says that the byte order is not this machine's.
    pub fn new(
        bytes: &'a [u8],
        layout: &'a Layout,
        element: Element<'a>,
        swapped: bool,
    ) -> Result<Self> {
        Self::checked(bytes, Cow::Borrowed(layout), element, swapped)
    }

    fn checked(
        bytes: &'a [u8],
        layout: Cow<'a, Layout>,
        element: Element<'a>,
        swapped: bool,
    ) -> Result<Self> {
        if layout.item_size != element.size() || bytes.len() < layout.span() {
            return Err(Error::invalid("the array's layout does not fit its memory"));
        }
        Ok(Self {
            bytes,
            layout,
            element,
            swapped,
        })
    }

    /// Views a slice whose items are of type `element`.
    pub fn of_slice<T: bytemuck::Pod>(items: &'a [T], element: Element<'a>) -> Result<Self> {
        let layout = Layout::contiguous([items.len()].into_iter(), size_of::<T>())?;
        Self::checked(
            bytemuck::cast_slice(items),
            Cow::Owned(layout),
            element,
            false,
        )
    }

    /// How many elements have to be read: those that broadcasting repeats count once.
    pub fn stored_len(&self) -> usize {
        self.layout.stored_len
    }
}
