//! NumPy's `__array_interface__` and `__cuda_array_interface__`, which is the same for GPU memory, in both directions.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::Any;
use crate::array::{Array, Stream};
use crate::element::Element;
use crate::error::{bad_type, bad_value, raise};

/// The array of an object that has one of the two. The interface names no GPU, so it is taken to be the rank's, or else the current one.
pub(crate) fn inspect(
    name: &'static str,
    object: &Any<'_>,
    stream: &mut Stream,
    own_gpu: Option<usize>,
) -> PyResult<Option<Array>> {
    let py = object.py();
    let (interface, gpu) = match object.getattr_opt(intern!(py, "__cuda_array_interface__"))? {
        Some(interface) => {
            (interface, Some(own_gpu.map_or_else(|| tutti::current_device().map_err(raise), Ok)?))
        }
        None => match object.getattr_opt(intern!(py, "__array_interface__"))? {
            Some(interface) => (interface, None),
            None => return Ok(None),
        },
    };
    let optional = |key| {
        interface.call_method1(intern!(py, "get"), (key,)).map(|value| (!value.is_none()).then_some(value))
    };
    let read = || -> PyResult<_> {
        let (address, is_read_only): (usize, bool) = interface.get_item("data")?.extract()?;
        let strides = optional("strides")?.map(|strides| strides.extract::<Vec<isize>>()).transpose()?;
        let fields = optional("descr")?.map(|fields| fields.to_string()).unwrap_or_default();
        let element = Element::of_typestr(&interface.get_item("typestr")?.extract::<String>()?, &fields);
        let its_stream = optional("stream")?.map(|stream| stream.extract::<usize>()).transpose()?;
        Ok((
            address,
            is_read_only,
            interface.get_item("shape")?.extract::<Vec<usize>>()?,
            strides,
            element,
            its_stream,
        ))
    };
    let (address, is_read_only, shape, strides, element, its_stream) = read()
        .map_err(|why| bad_type(name, format_args!("has an array interface that cannot be read: {why}")))?;
    let element =
        element.ok_or_else(|| bad_type(name, "holds references to objects, or elements of no known size"))?;
    if optional("mask")?.is_some() {
        return Err(bad_type(name, "has a mask"));
    }
    // The interface calls the default stream 1.
    if its_stream.is_some_and(|its| !stream.is_given && (*stream.handle.get_or_insert(its)).max(1) != its) {
        return Err(bad_value(name, "has another stream than the arrays before it; pass `stream`"));
    }
    let is_plain = |(at, stride): (usize, &isize)| {
        shape.get(at) == Some(&1)
            || *stride as usize == shape.iter().skip(at + 1).product::<usize>() * element.bytes
    };
    let is_contiguous = strides.iter().flatten().enumerate().all(is_plain);
    Ok(Some(Array { name, address, element, shape, gpu, is_writable: !is_read_only, is_contiguous }))
}

/// The interface of a contiguous array that no stream has work on.
pub(crate) fn export<'py>(py: Python<'py>, array: &Array) -> PyResult<Bound<'py, PyDict>> {
    let interface = PyDict::new(py);
    interface.set_item("version", 3)?;
    interface.set_item("shape", PyTuple::new(py, &array.shape)?)?;
    interface.set_item("typestr", array.element.typestr())?;
    interface.set_item("data", (array.address, false))?;
    Ok(interface)
}
