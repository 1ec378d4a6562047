//! The buffer protocol. pyo3's wrapper refuses scalars, and exporters that give no strides.

use std::ffi::CStr;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::Any;
use crate::array::Array;
use crate::element::Element;
use crate::error::bad_type;

/// Keeps the memory from being freed or resized. An exporter may point into the box.
pub(crate) struct Buffer(Box<ffi::Py_buffer>);

// SAFETY: the view is only read, and is released with the GIL.
unsafe impl Send for Buffer {}

impl Buffer {
    pub(crate) fn of(object: &Any<'_>) -> Option<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the GIL is held, and it fills in the view or sets an exception.
        if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut *view, ffi::PyBUF_RECORDS_RO) } == 0 {
            return Some(Self(view));
        }
        PyErr::take(object.py());
        None
    }

    pub(crate) fn describe(&self, name: &'static str) -> PyResult<Array> {
        let view = &*self.0;
        // SAFETY: a format is a string, and the shape has an entry for each dimension.
        unsafe {
            let format = if view.format.is_null() { c"B" } else { CStr::from_ptr(view.format) };
            let element = Element::of_format(format, view.itemsize as usize);
            Ok(Array {
                name,
                address: view.buf.expose_provenance(),
                element: element.ok_or_else(|| bad_type(name, "holds references to objects"))?,
                shape: (0..view.ndim as usize).map(|at| view.shape.add(at).read() as usize).collect(),
                gpu: None,
                is_writable: view.readonly == 0,
                is_contiguous: ffi::PyBuffer_IsContiguous(view, b'C' as _) == 1,
            })
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the GIL is held, and the view has been filled in.
        Python::attach(|_| unsafe { ffi::PyBuffer_Release(&raw mut *self.0) });
    }
}
