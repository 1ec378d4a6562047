//! Calls that may wait. They release the GIL, and on the main thread they run signal handlers meanwhile. If one raises, as that
//! of Ctrl-C does, the communicator is aborted, since its peers are in the middle of the call.

use std::cell::{Cell, RefCell};

use pyo3::prelude::*;

use crate::error::{misuse, raise};

thread_local! {
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    static IS_IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// No other thread has handlers to run, and a daemon must not take the GIL while the interpreter ends.
pub(crate) fn is_main_thread() -> bool {
    rustix::thread::gettid() == rustix::process::getpid()
}

pub(crate) fn has_handler_raised() -> bool {
    if is_main_thread() && RAISED.with_borrow(Option::is_none) {
        IS_IN_HANDLER.set(true);
        let raised = Python::attach(|py| py.check_signals().err());
        IS_IN_HANDLER.set(false);
        RAISED.set(raised);
    }
    RAISED.with_borrow(Option::is_some)
}

pub(crate) fn wait<T: Send>(py: Python<'_>, call: impl FnOnce() -> tutti::Result<T> + Send) -> PyResult<T> {
    if IS_IN_HANDLER.get() {
        return Err(misuse(
            "a signal handler has interrupted a call, so it can only abort; set a flag for later",
        ));
    }
    let outcome = py.detach(|| tutti::raw::interruptible(has_handler_raised, call));
    RAISED.take().map_or_else(|| outcome.map_err(raise), Err)
}
