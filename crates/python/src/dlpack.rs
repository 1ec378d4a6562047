//! DLPack, in both directions, and in its first form and that with a version.

use std::any::Any as Owner;
use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};

use crate::Any;
use crate::array::Array;
use crate::element::Element;
use crate::error::{bad_type, bad_value};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const PINNED: i32 = 3;
const ROCM: i32 = 10;
const ROCM_PINNED: i32 = 11;
const MANAGED: i32 = 13;
const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: usize,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null stands for a contiguous tensor.
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Plain {
    tensor: Tensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

const PLAIN: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";

pub(crate) fn device(gpu: Option<usize>) -> (i32, i32) {
    let is_amd = |gpu| {
        tutti::gpus().is_ok_and(|gpus| {
            gpus.get(gpu).is_some_and(|gpu: &tutti::GpuInfo| gpu.arch.vendor() == tutti::Vendor::Amd)
        })
    };
    gpu.map_or((CPU, 0), |gpu| (if is_amd(gpu) { ROCM } else { CUDA }, gpu as i32))
}

pub(crate) fn gpu_of(name: &str, object: &Any<'_>) -> PyResult<Option<usize>> {
    let Some(ask) = object.getattr_opt(intern!(object.py(), "__dlpack_device__"))? else { return Ok(None) };
    match ask.call0()?.extract()? {
        (CPU | PINNED | ROCM_PINNED, _) => Ok(None),
        (CUDA | MANAGED | ROCM, gpu) => Ok(Some(gpu)),
        (other, _) => Err(bad_value(
            name,
            format_args!("is on DLPack's device type {other}, and not on a CPU, or a GPU of CUDA or ROCm"),
        )),
    }
}

/// Returns the capsule too. It is not consumed, so it keeps the memory until it is dropped.
pub(crate) fn inspect<'py>(
    name: &'static str,
    object: &Any<'py>,
    stream: &mut Option<usize>,
) -> PyResult<(Array, Any<'py>)> {
    let (py, gpu) = (object.py(), gpu_of(name, object)?);
    let wishes = PyDict::new(py);
    // Our own arrays have no work to follow, and so leave the choice of a stream to others.
    if gpu.is_some() && !object.is_instance_of::<crate::symmetric::Symmetric>() {
        // DLPack calls the default stream 1.
        wishes.set_item(
            "stream",
            (*stream.insert(stream.map_or_else(|| current_stream(object), Ok)?)).max(1),
        )?;
    }
    let of_an_old_library = wishes.copy()?;
    wishes.set_item("max_version", (1, 0))?;
    let capsule = object.call_method("__dlpack__", (), Some(&wishes)).or_else(|error| {
        if error.is_instance_of::<PyTypeError>(py) {
            object.call_method("__dlpack__", (), Some(&of_an_old_library))
        } else {
            Err(error)
        }
    });
    let capsule = capsule.map_err(|error| bad_type(name, format_args!("cannot be shared: {error}")))?;

    let open = |kind| {
        capsule
            .cast::<PyCapsule>()
            .ok()
            .filter(|capsule| capsule.is_valid_checked(Some(kind)))?
            .pointer_checked(Some(kind))
            .ok()
    };
    // SAFETY: a capsule of that name holds that structure, and its lists have an entry for each dimension.
    unsafe {
        let (tensor, flags) = match (open(VERSIONED).map(|at| at.cast::<Versioned>().as_ref()), open(PLAIN)) {
            (Some(Versioned { version: [1, _], flags, tensor, .. }), _) => (tensor, *flags),
            (_, Some(at)) => (at.cast::<Tensor>().as_ref(), 0),
            _ => return Err(bad_type(name, "gave no capsule of DLPack 1")),
        };
        let list = |at: *const i64| {
            NonNull::new(at.cast_mut())
                .map(|at| NonNull::slice_from_raw_parts(at, tensor.dimensions as usize).as_ref())
        };
        let shape = list(tensor.shape).unwrap_or_default();
        let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
        if bits % 8 != 0 {
            return Err(bad_type(name, "has elements that are not whole bytes"));
        }
        let array = Array {
            name,
            address: tensor.data + tensor.byte_offset as usize,
            element: if tensor.lanes == 1 {
                Element::of_code(tensor.code, bits / 8)
            } else {
                Element::opaque((tensor.code, tensor.lanes), bits / 8)
            },
            shape: shape.iter().map(|extent| *extent as usize).collect(),
            gpu,
            is_writable: flags & (READ_ONLY | IS_COPY) == 0,
            is_contiguous: list(tensor.strides).is_none_or(|strides| {
                strides
                    .iter()
                    .zip(contiguous_strides(shape))
                    .zip(shape)
                    .all(|((own, plain), extent)| *own == plain || *extent == 1)
            }),
        };
        Ok((array, capsule))
    }
}

/// Only CuPy has a current stream to ask for.
fn current_stream(object: &Any<'_>) -> PyResult<usize> {
    match object.py().import("sys")?.getattr("modules")?.get_item("cupy") {
        Ok(cupy) if object.is_instance(&cupy.getattr("ndarray")?)? => {
            cupy.getattr("cuda")?.call_method0("get_current_stream")?.getattr("ptr")?.extract()
        }
        _ => Ok(0),
    }
}

fn contiguous_strides(shape: &[i64]) -> Vec<i64> {
    (1..=shape.len())
        .map(|after| shape[after..].iter().fold(1, |stride: i64, extent| stride.saturating_mul(*extent)))
        .collect()
}

/// A capsule of a contiguous array, which keeps `owner` until its consumer is done.
pub(crate) fn export<'py>(
    py: Python<'py>,
    array: &Array,
    owner: impl Owner + Send,
    is_versioned: bool,
) -> PyResult<Bound<'py, PyCapsule>> {
    type Context = Box<dyn Owner + Send>;
    macro_rules! capsule {
        ($kind:ident, $name:expr, $tensor:expr, $context:expr, { $($more:tt)* }) => {{
            unsafe extern "C" fn deleter(managed: *mut $kind) {
                // SAFETY: both boxes were made below, and whoever has the tensor calls this once.
                drop(unsafe { Box::from_raw(Box::from_raw(managed).context.cast::<Context>()) });
            }
            /// A consumer renames the capsule, and then calls the deleter itself.
            unsafe extern "C" fn destructor(capsule: *mut ffi::PyObject) {
                // SAFETY: under this name it still holds the tensor.
                unsafe {
                    if ffi::PyCapsule_IsValid(capsule, $name.as_ptr()) == 1 {
                        deleter(ffi::PyCapsule_GetPointer(capsule, $name.as_ptr()).cast());
                    }
                }
            }
            let managed = NonNull::from(Box::leak(Box::new($kind { tensor: $tensor, context: $context, deleter, $($more)* })));
            // SAFETY: the destructor fits the pointer.
            unsafe { PyCapsule::new_with_pointer_and_destructor(py, managed.cast(), $name, Some(destructor)) }
        }};
    }
    let shape: Vec<_> = array.shape.iter().map(|extent| *extent as i64).collect();
    let strides = contiguous_strides(&shape);
    let tensor = Tensor {
        data: array.address,
        device: device(array.gpu).into(),
        dimensions: shape.len() as i32,
        code: array.element.code,
        bits: 8 * array.element.bytes as u8,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    let context = Box::into_raw(Box::<Context>::new(Box::new((owner, shape, strides)))).cast();
    if is_versioned {
        capsule!(Versioned, VERSIONED, tensor, context, { version: [1, 0], flags: 0 })
    } else {
        capsule!(Plain, PLAIN, tensor, context, {})
    }
}
