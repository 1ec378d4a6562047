//! What the backend for PyTorch needs beyond the C API, which this module exports for it. `communicator.hpp` declares these.

use std::ffi::{c_int, c_void};

use pyo3::prelude::*;
use rustix::process::Signal;
use tutti_c_api as _;

use crate::waiting::is_main_thread;

/// Whether Ctrl-C is about to raise `KeyboardInterrupt` in this thread. It runs no handler: as on PyTorch's own backends, those wait until
/// the call is over, so that they may make calls themselves.
fn has_ctrl_c() -> bool {
    let is_pending = |py: Python<'_>| {
        let signal = py.import("_signal")?;
        let handler = signal.call_method1("getsignal", (Signal::INT.as_raw(),))?;
        // SAFETY: the thread is attached. The first function takes the signal, and the second puts it back.
        PyResult::Ok(
            handler.is(signal.getattr("default_int_handler")?)
                && unsafe {
                    pyo3::ffi::PyOS_InterruptOccurred() != 0
                        && pyo3::ffi::PyErr_SetInterruptEx(Signal::INT.as_raw()) == 0
                },
        )
    };
    is_main_thread() && Python::try_attach(is_pending).is_some_and(|pending| pending.unwrap_or(false))
}

#[unsafe(no_mangle)]
extern "C" fn tutti_python_has_ctrl_c() -> c_int {
    has_ctrl_c().into()
}

/// Runs `call`, whose waits Ctrl-C ends with an abort.
#[unsafe(no_mangle)]
extern "C" fn tutti_python_until_ctrl_c(
    call: extern "C" fn(*mut c_void) -> c_int,
    context: *mut c_void,
) -> c_int {
    tutti::raw::interruptible(has_ctrl_c, || call(context))
}
