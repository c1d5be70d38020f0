//! Borrows an array's memory from its Python owner.

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule, PyString};
use tallyboard_core::array::{ArrayView, Element, Layout};

use crate::arguments::Any;
use crate::dlpack::{self, Placement};
use crate::errors::{guarded, refusal};
use crate::{memory, plain};

/// The type of an array's elements.
pub enum Kind {
    Named(Element<'static>),
    Coded(Box<[f32; 256]>),
}

impl Kind {
    pub fn element(&self) -> Element<'_> {
        match self {
            Self::Named(element) => *element,
            Self::Coded(table) => Element::Coded(table),
        }
    }
}

#[expect(dead_code, reason = "held only to keep the memory alive")]
enum Owner {
    Buffer(PyUntypedBuffer),
    Capsule(Py<PyCapsule>),
    Storage(Option<Py<PyAny>>),
}

struct Start(*const u8);
// SAFETY: the memory is only read, and `Owner` keeps it alive for every thread, but for the race
// that `Array::view` describes.
unsafe impl Send for Start {}
// SAFETY: as above.
unsafe impl Sync for Start {}

/// A view of host memory that keeps it alive.
#[pyclass(frozen, module = "tallyboard._native")]
pub struct Array {
    start: Start,
    layout: Layout,
    kind: Kind,
    swapped: bool,
    _owner: Owner,
}

#[pymethods]
impl Array {
    /// Borrows through the buffer protocol.
    #[staticmethod]
    fn of_buffer(source: &Any, dtype: &Any, swapped: bool) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(source)?;
        if buffer.suboffsets().is_some() {
            return Err(refusal::<PyTypeError>(
                "arrays of pointers are not supported",
            ));
        }
        let placement = Placement {
            origin: buffer.buf_ptr().cast_const().cast(),
            item_size: buffer.item_size(),
            shape: buffer.shape().to_vec(),
            strides: buffer.strides().to_vec(),
        };
        Self::new(&placement, dtype, swapped, Owner::Buffer(buffer))
    }

    /// Borrows a plain, contiguous CPU tensor of floats with no Python code; `None` for any other.
    #[staticmethod]
    fn of_plain_tensor(tensor: &Any) -> PyResult<Option<Self>> {
        let Some(found) = plain::floats(tensor, usize::MAX)? else {
            return Ok(None);
        };
        memory::require_reserve()?;
        // SAFETY: no Python code has run since the tensor was described. A scalar's shape may be
        // null, and is not read.
        let len = |axis| unsafe { found.shape.cast::<i64>().add(axis).read() } as usize;
        let shape = (0..found.shape.len()).map(len);
        Ok(Some(Self {
            start: Start(found.origin),
            layout: guarded(|| Layout::contiguous(shape, found.element.size()))?,
            kind: Kind::Named(found.element),
            swapped: false,
            _owner: Owner::Storage(found.storage.map(Bound::unbind)),
        }))
    }

    /// Borrows a DLPack tensor whose storage has `stored_bytes` from its first element on.
    #[staticmethod]
    fn of_dlpack(capsule: Bound<PyCapsule>, dtype: &Any, stored_bytes: isize) -> PyResult<Self> {
        let placement = dlpack::placement(&capsule)?;
        let array = Self::new(&placement, dtype, false, Owner::Capsule(capsule.unbind()))?;
        // Sharded training frees a parameter by shrinking its storage, and leaves its shape.
        if array.layout.span() > stored_bytes.max(0) as usize {
            return Err(no_storage());
        }
        Ok(array)
    }
}

impl Array {
    fn new(placement: &Placement, dtype: &Any, swapped: bool, owner: Owner) -> PyResult<Self> {
        memory::require_reserve()?;
        let (shape, strides) = (&placement.shape, &placement.strides);
        let layout = guarded(|| Layout::new(shape, strides, placement.item_size))?;
        if placement.origin.is_null() && layout.span() > 0 {
            return Err(no_storage());
        }
        Ok(Self {
            start: Start(placement.origin.wrapping_sub(layout.lead())),
            layout,
            kind: kind(dtype)?,
            swapped,
            _owner: owner,
        })
    }

    pub fn view(&self) -> PyResult<ArrayView<'_>> {
        let bytes = match self.layout.span() {
            0 => &[],
            // SAFETY: the owner vouches for this span and outlives the borrow. Another thread may
            // write to it, as with any buffer: the core then reads stale values, within bounds.
            // One race remains. A capsule keeps the tensor alive but not its memory, which another
            // thread or a signal handler can free with `resize_` or `set_` during a long call.
            // torch's own operations have the same race with threads, and it offers no way to pin
            // a storage for a while.
            span => unsafe { std::slice::from_raw_parts(self.start.0, span) },
        };
        let element = self.kind.element();
        guarded(|| ArrayView::new(bytes, &self.layout, element, self.swapped))
    }
}

fn no_storage() -> PyErr {
    refusal::<PyValueError>("the tensor's storage has been freed")
}

/// From a dtype's name, or from the float32 values of all 256 bytes.
pub fn kind(dtype: &Any) -> PyResult<Kind> {
    if let Ok(table) = dtype.cast::<PyBytes>() {
        let values = bytemuck::pod_collect_to_vec(table.as_bytes()).try_into();
        let error = |_| PyValueError::new_err("a value table has 256 entries");
        return values.map(Kind::Coded).map_err(error);
    }
    Ok(Kind::Named(match dtype.cast::<PyString>()?.to_str()? {
        "float32" => Element::F32,
        "bfloat16" => Element::Bf16,
        "float16" => Element::F16,
        "float64" => Element::F64,
        "int64" => Element::I64,
        "uint64" => Element::U64,
        "int32" => Element::I32,
        "uint32" => Element::U32,
        "int16" => Element::I16,
        "uint16" => Element::U16,
        "int8" => Element::I8,
        "uint8" => Element::U8,
        "bool" => Element::Bool,
        other => return Err(refusal::<PyTypeError>(format!("unsupported dtype {other}"))),
    }))
}
