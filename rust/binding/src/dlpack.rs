//! Reads where a tensor lies from its DLPack capsule.
//!
//! The capsule is never marked as consumed, so its own destructor releases the tensor.

use std::ffi::c_void;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tallyboard_core::array::Element;

/// Ordinary host memory, and host memory that CUDA or ROCm has pinned.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];

/// `DLTensor`, the first member of what the capsule points to.
#[repr(C)]
pub struct Header {
    data: *const c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// An array's place in memory, as its owner describes it.
pub struct Placement {
    /// The address of the element at index zero.
    pub origin: *const u8,
    pub item_size: usize,
    pub shape: Vec<usize>,
    /// In bytes.
    pub strides: Vec<isize>,
}

impl Header {
    /// The element type and the address of the first element, for floats in host memory.
    pub fn floats(&self) -> Option<(Element<'static>, *const u8)> {
        const FLOAT: u8 = 2;
        const BFLOAT: u8 = 4;
        let element = match (self.type_code, self.bits, self.lanes) {
            (FLOAT, 32, 1) => Element::F32,
            (BFLOAT, 16, 1) => Element::Bf16,
            (FLOAT, 16, 1) => Element::F16,
            (FLOAT, 64, 1) => Element::F64,
            _ => return None,
        };
        let is_readable = HOST_DEVICES.contains(&self.device_type) && !self.data.is_null();
        let origin = self
            .data
            .cast::<u8>()
            .wrapping_add(self.byte_offset as usize);
        is_readable.then_some((element, origin))
    }

    /// Where the length of each axis is kept.
    pub fn shape(&self) -> *const [i64] {
        std::ptr::slice_from_raw_parts(self.shape, self.ndim.try_into().unwrap_or(0))
    }

    /// The number of elements, if they lie side by side in order.
    ///
    /// # Safety
    /// The shape and the strides are still the tensor's.
    pub unsafe fn contiguous_len(&self) -> Option<usize> {
        let mut len = 1_i64;
        for axis in (0..usize::try_from(self.ndim).ok()?).rev() {
            // SAFETY: the caller's promise; both arrays have `ndim` entries, unless they are null.
            let (size, stride) = unsafe {
                let stride = (!self.strides.is_null()).then(|| self.strides.add(axis).read());
                (self.shape.add(axis).read(), stride.unwrap_or(len))
            };
            len = len
                .checked_mul(size)
                .filter(|_| size == 1 || stride == len)?;
        }
        len.try_into().ok()
    }
}

pub fn placement(capsule: &Bound<PyCapsule>) -> PyResult<Placement> {
    let pointer = capsule.pointer_checked(Some(c"dltensor"))?;
    // SAFETY: a capsule of this name points to a DLManagedTensor that lives as long as it does.
    let header = unsafe { pointer.cast::<Header>().as_ref() };
    if !HOST_DEVICES.contains(&header.device_type) {
        return Err(PyValueError::new_err("the tensor is not in host memory"));
    }
    let item_size = usize::from(header.bits) * usize::from(header.lanes) / 8;
    let axes = 0..usize::try_from(header.ndim).unwrap_or(0);
    // SAFETY: only called with the header's own non-null arrays, which have `ndim` entries.
    let entry = |array: *const i64, axis: usize| unsafe { array.add(axis).read() };
    let shape: Vec<_> = axes
        .clone()
        .map(|i| entry(header.shape, i) as usize)
        .collect();
    let stride = |axis: usize| match header.strides.is_null() {
        true => shape[axis + 1..].iter().product::<usize>() as isize,
        false => entry(header.strides, axis) as isize,
    };
    let strides = axes
        .map(|i| stride(i).saturating_mul(item_size as isize))
        .collect();
    let origin = header
        .data
        .cast::<u8>()
        .wrapping_add(header.byte_offset as usize);
    Ok(Placement {
        origin,
        item_size,
        shape,
        strides,
    })
}
