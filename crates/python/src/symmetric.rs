//! Memory that all ranks can reach, as an array for any library.

use std::sync::Arc;

use pyo3::exceptions::{PyAttributeError, PyBufferError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyTuple};
use tutti::raw::{Allocation, Memory};

use crate::array::Array;
use crate::element::Element;
use crate::error::{bad_type, bad_value, natural};
use crate::waiting::wait;
use crate::{Any, dlpack, interface};

/// One rank's part of an allocation that all ranks can reach. It is used through DLPack or an array interface.
#[pyclass(frozen, module = "tutti")]
pub(crate) struct Symmetric {
    allocation: Arc<Allocation>,
    array: Array,
}

impl Symmetric {
    pub(crate) fn allocate(
        comm: &tutti::Communicator,
        shape: &Any<'_>,
        dtype: &Any<'_>,
        on_gpu: bool,
    ) -> PyResult<Self> {
        let extents = shape.extract().map(|only| vec![only]).or_else(|_| shape.extract::<Vec<i64>>());
        let extents =
            extents.map_err(|_| bad_type("shape", "is neither an integer nor a sequence of them"))?;
        let extents =
            extents.into_iter().map(|extent| natural("shape", extent)).collect::<PyResult<Vec<_>>>()?;
        let element = Element::named(dtype)?;
        let bytes = extents.iter().try_fold(element.bytes, |bytes, extent| bytes.checked_mul(*extent));
        let bytes = bytes.ok_or_else(|| bad_value("shape", "is more than any memory can hold"))?;

        let allocation =
            wait(shape.py(), || comm.allocate(bytes, if on_gpu { Memory::Gpu } else { Memory::Host }))?;
        let address = allocation.as_ptr().expose_provenance();
        let gpu = if on_gpu { comm.device() } else { None };
        let array =
            Array { name: "", address, element, shape: extents, gpu, is_writable: true, is_contiguous: true };
        Ok(Self { allocation: Arc::new(allocation), array })
    }
}

#[pymethods]
impl Symmetric {
    /// The shape of each rank's array.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.array.shape)
    }

    /// The name of the elements' type.
    #[getter]
    fn dtype(&self) -> &str {
        self.array.element.name
    }

    /// The address of each rank's part in this process, for kernels.
    #[getter]
    fn pointers(&self) -> Vec<usize> {
        (0..).map_while(|rank| self.allocation.peer(rank)).map(|start| start.expose_provenance()).collect()
    }

    /// Another rank's part.
    fn peer(&self, rank: i64) -> PyResult<Self> {
        let start = self
            .allocation
            .peer(natural("rank", rank)?)
            .ok_or_else(|| bad_value("rank", format_args!("is {rank}, which is no rank")))?;
        let array =
            Array { address: start.expose_provenance(), shape: self.array.shape.clone(), ..self.array };
        Ok(Self { allocation: self.allocation.clone(), array })
    }

    #[getter(__array_interface__)]
    fn array_interface<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.array.gpu.map_or_else(
            || interface::export(py, &self.array),
            |_| Err(PyAttributeError::new_err("it is GPU memory")),
        )
    }

    #[getter(__cuda_array_interface__)]
    fn cuda_array_interface<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.array.gpu.map_or_else(
            || Err(PyAttributeError::new_err("it is host memory")),
            |_| interface::export(py, &self.array),
        )
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::device(self.array.gpu)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Any<'py>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        // It has no work of its own for a stream to follow.
        let _ = stream;
        if copy == Some(true) || dl_device.is_some_and(|wanted| wanted != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err(
                "symmetric memory is shared where it lies; copy the array afterwards",
            ));
        }
        dlpack::export(
            py,
            &self.array,
            self.allocation.clone(),
            max_version.is_some_and(|(major, _)| major >= 1),
        )
    }

    fn __repr__(&self) -> String {
        format!(
            "<tutti.Symmetric {:?} of {} on {}>",
            self.array.shape,
            self.dtype(),
            crate::array::place(self.array.gpu)
        )
    }
}
