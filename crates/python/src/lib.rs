//! `tutti._native`, over the public API. `python/tutti/_native.pyi` has its types.
//!
//! - `communicator` is the class, `calls` and `transfers` its calls on arrays, and `request` those that do not block. `serving` has its classes.
//! - `array` borrows arrays: `torch`'s directly, and others through `buffer`, `dlpack` or `interface`.
//! - `waiting` releases the GIL and answers signals, and `error` raises exceptions. `backend` serves the backend for PyTorch.

mod array;
mod backend;
mod buffer;
mod calls;
mod communicator;
mod dlpack;
mod element;
mod error;
mod interface;
mod request;
mod serving;
mod symmetric;
mod torch;
mod transfers;
mod waiting;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        communicator::Communicator,
        request::{Request, Status, wait_all, wait_any},
        serving::{AllReduceNorm, Experts},
        symmetric::Symmetric,
    };

    /// Makes the id of a new job. Give it to every rank, for `Communicator.join`.
    #[pyfunction]
    fn unique_id() -> PyResult<[u8; 128]> {
        tutti::UniqueId::new().map(tutti::UniqueId::to_bytes).map_err(crate::error::raise)
    }

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}

type Any<'py> = Bound<'py, PyAny>;

/// The part of the communicator that is simpler in Python.
fn objects(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import(pyo3::intern!(py, "tutti._objects"))
}
