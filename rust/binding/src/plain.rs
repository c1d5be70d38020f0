//! Reads the commonest arguments with no Python code: after a training step, each Python call
//! costs microseconds. Anything that would need a conversion, a warning or an error gives `None`,
//! and the caller takes the general path.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyFloat, PyInt, PyString, PyType};
use pyo3::{ffi, intern};
use tallyboard_core::array::{ArrayView, Element, Layout};
use tallyboard_core::histogram::{self, BinRule, Histogram};

use crate::arguments::{self, Any};
use crate::dlpack::Header;
use crate::work::interruptible;

/// With more values than this, the general path's own time hardly shows.
const MOST_VALUES: usize = 1 << 16;

/// A tag, a step and a finite wall time.
#[inline(always)]
pub fn moment<'a>(tag: &'a Any, step: &Any, time: &Any) -> Option<(&'a str, i64, f64)> {
    let tag = tag.cast_exact::<PyString>().ok()?.to_str().ok()?;
    let step = if step.is_none() {
        0
    } else {
        step.cast_exact::<PyInt>().ok()?.extract().ok()?
    };
    let time = if time.is_none() {
        arguments::now()
    } else {
        time.cast_exact::<PyFloat>().ok()?.value()
    };
    time.is_finite().then_some((tag, step, time))
}

/// A float, or the one element of a CPU tensor.
#[inline(always)]
pub fn number(value: &Any) -> PyResult<Option<f32>> {
    if let Ok(float) = value.cast_exact::<PyFloat>() {
        return Ok(Some(float.value() as f32));
    }
    with_floats(value, 1, |element, bytes| match element {
        Element::F64 => bytemuck::pod_read_unaligned::<f64>(bytes) as f32,
        Element::F32 => bytemuck::pod_read_unaligned(bytes),
        _ => element.narrow_value(bytemuck::pod_read_unaligned(bytes)),
    })
}

/// The default histogram of a small CPU tensor whose values are all finite.
pub fn histogram(values: &Any) -> PyResult<Option<Histogram>> {
    let reduce = |element: Element, bytes: &[u8]| {
        let (size, len) = (element.size(), bytes.len() / element.size());
        interruptible(values.py(), len, |runtime, stop| {
            let layout = Layout::contiguous([len].into_iter(), size)?;
            let view = ArrayView::new(bytes, &layout, element, false)?;
            histogram::histogram(&view, &BinRule::tensorflow(), runtime, stop)
        })
    };
    let reduced = with_floats(values, MOST_VALUES, reduce)?.and_then(Result::ok);
    Ok(reduced.filter(|found| found.stats().nan_count == 0 && found.stats().inf_count == 0))
}

/// The start of DLPack's table of functions in version 1, which torch has from 2.10 on.
#[repr(C)]
struct ExchangeTable {
    major_version: u32,
    minor_version: u32,
    earlier_table: *const c_void,
    other_functions: [*const c_void; 3],
    describe: Option<Describe>,
}
type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut Header) -> c_int;

struct Torch {
    /// Tensor and Parameter. A subclass may mean anything.
    types: [Py<PyType>; 2],
    describe: Describe,
    /// Gives a tensor's lazy negation. `is_neg` would release the GIL.
    flags_of: Py<PyAny>,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

/// Lets the shortcuts read tensors of these types, if they have a table that is understood.
#[pyfunction]
pub fn know_tensors(
    py: Python,
    types: [Py<PyType>; 2],
    table: &Bound<PyCapsule>,
    flags_of: Py<PyAny>,
) {
    let Ok(pointer) = table.pointer_checked(Some(c"dlpack_exchange_api")) else {
        return;
    };
    // SAFETY: a capsule of this name points to a static table that starts with its version.
    if unsafe { pointer.cast::<u32>().read() } == 1
        // SAFETY: version 1 starts with these fields.
        && let Some(describe) = unsafe { pointer.cast::<ExchangeTable>().as_ref() }.describe
    {
        let _ = TORCH.set(
            py,
            Torch {
                types,
                describe,
                flags_of,
            },
        );
    }
}

/// Where the elements of a contiguous CPU tensor of floats lie.
pub struct Floats<'py> {
    pub element: Element<'static>,
    pub origin: *const u8,
    pub len: usize,
    /// Valid until Python code runs.
    pub shape: *const [i64],
    /// The tensor's storage, which holds all of them. Not looked up for a lone number.
    pub storage: Option<Any<'py>>,
}

/// Runs `read`, which must run no Python code, on a contiguous CPU tensor of 1 to `most` floats.
fn with_floats<T>(
    tensor: &Any,
    most: usize,
    read: impl FnOnce(Element<'static>, &[u8]) -> T,
) -> PyResult<Option<T>> {
    Ok(floats(tensor, most)?.map(
        |Floats {
             element,
             origin,
             len,
             ..
         }| {
            // SAFETY: the storage holds these bytes. The GIL is kept, so Python cannot free them; a
            // torch operation that another thread is in can, as `Array::view` describes.
            read(element, unsafe {
                std::slice::from_raw_parts(origin, len * element.size())
            })
        },
    ))
}

/// Finds the 1 to `most` elements of a plain tensor.
#[inline]
pub fn floats<'py>(tensor: &Any<'py>, most: usize) -> PyResult<Option<Floats<'py>>> {
    let (py, kind) = (tensor.py(), tensor.get_type_ptr().cast());
    let is_known = |torch: &&Torch| torch.types.iter().any(|known| known.as_ptr() == kind);
    let Some(torch) = TORCH.get(py).filter(is_known) else {
        return Ok(None);
    };
    // The first look only saves work: a torch function mode can run Python code in between.
    if torch.describe(tensor, most).is_none()
        || torch.flags_of.bind(py).call1((tensor,))?.is_truthy()?
    {
        return Ok(None);
    }
    // Sharded training frees a parameter by shrinking its storage, and leaves its shape.
    let offset: usize = tensor
        .call_method0(intern!(py, "storage_offset"))?
        .extract()?;
    let (mut storage, mut stored) = (None, usize::MAX);
    if most > 1 || offset > 0 {
        let found = storage.insert(tensor.call_method0(intern!(py, "untyped_storage"))?);
        stored = found.call_method0(intern!(py, "nbytes"))?.extract()?;
    }
    let fits = |found: &Floats| (offset + found.len) * found.element.size() <= stored;
    Ok(torch
        .describe(tensor, most)
        .filter(fits)
        .map(|found| Floats { storage, ..found }))
}

impl Torch {
    fn describe<'py>(&self, tensor: &Any<'py>, most: usize) -> Option<Floats<'py>> {
        let mut header = MaybeUninit::uninit();
        // SAFETY: the tensor is of the table's type, the GIL is held, and `header` is writable.
        if unsafe { (self.describe)(tensor.as_ptr(), header.as_mut_ptr()) } != 0 {
            PyErr::take(tensor.py()); // A sparse tensor, for example.
            return None;
        }
        // SAFETY: success fills the header, whose arrays stay valid until Python code runs.
        let (header, len) = unsafe {
            (
                header.assume_init_ref(),
                header.assume_init_ref().contiguous_len()?,
            )
        };
        let (element, origin) = header.floats()?;
        (1..=most).contains(&len).then_some(Floats {
            element,
            origin,
            len,
            shape: header.shape(),
            storage: None,
        })
    }
}
