//! The classes `tutti.Request` and `tutti.Status`.

use std::pin::Pin;
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::task::{Context, Waker};

use pyo3::prelude::*;
use tutti_base::sync::lock;

use crate::Any;
use crate::array::Held;
use crate::error::{misuse, raise};
use crate::waiting::wait;

/// What is known of a message: the rank that sent it, its tag, and its number of elements.
#[pyclass(frozen, get_all, eq, module = "tutti")]
#[derive(PartialEq)]
pub(crate) struct Status {
    source: usize,
    tag: u32,
    count: usize,
}

impl From<tutti::Status> for Status {
    fn from(status: tutti::Status) -> Self {
        Self { source: status.source, tag: status.tag, count: status.count }
    }
}

#[pymethods]
impl Status {
    fn __repr__(&self) -> String {
        format!("tutti.Status(source={}, tag={}, count={})", self.source, self.tag, self.count)
    }
}

/// What a call returns once it is over.
pub(crate) enum Answer {
    None,
    Array(Py<PyAny>),
    /// An array that stands for numbers, and the function of `tutti._objects` that takes them out.
    Numbers(Py<PyAny>, &'static str),
    Status,
}

impl Answer {
    pub(crate) fn give(&self, py: Python<'_>, status: Option<tutti::Status>) -> PyResult<Py<PyAny>> {
        match (self, status) {
            (Self::Array(array), _) => Ok(array.clone_ref(py)),
            (Self::Numbers(array, take), _) => {
                Ok(crate::objects(py)?.call_method1(*take, (array,))?.unbind())
            }
            (Self::Status, Some(status)) => Ok(Py::new(py, Status::from(status))?.into_any()),
            _ => Ok(py.None()),
        }
    }
}

/// A call that is under way. It keeps the call's arrays, and can be awaited.
#[pyclass(frozen, module = "tutti")]
pub(crate) struct Request {
    /// It is locked only without the GIL, or without waiting. Only a drop takes it.
    inner: Mutex<Option<tutti::Request<'static>>>,
    held: Mutex<Held>,
    answer: Answer,
}

impl Request {
    pub(crate) fn new(inner: tutti::Request<'static>, held: Held, answer: Answer) -> Self {
        Self { inner: Mutex::new(Some(inner)), held: Mutex::new(held), answer }
    }

    /// None while another thread uses it.
    fn unless_busy(&self) -> Option<MutexGuard<'_, Option<tutti::Request<'static>>>> {
        match self.inner.try_lock() {
            Ok(inner) => Some(inner),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Gives the outputs that were copied their values.
    fn settle(&self, py: Python<'_>) -> PyResult<()> {
        let copied = std::mem::take(&mut lock(&self.held).copied);
        Held::copy_back(py, &copied)
    }

    fn ask(
        &self,
        py: Python<'_>,
        question: impl FnOnce(&mut tutti::Request<'static>) -> bool + Send,
    ) -> bool {
        py.detach(|| self.unless_busy().is_some_and(|mut inner| inner.as_mut().is_some_and(question)))
    }
}

#[pymethods]
impl Request {
    /// Whether `wait` would return at once.
    fn is_done(&self, py: Python<'_>) -> bool {
        self.ask(py, |request| request.is_done())
    }

    /// The same for somebody who awaits it, so that its timeout runs.
    fn _poll(&self, py: Python<'_>) -> bool {
        self.ask(py, |request| Pin::new(request).poll(&mut Context::from_waker(Waker::noop())).is_ready())
    }

    /// Waits for the call, and returns what it would have if it had blocked.
    fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let status = wait(py, || lock(&self.inner).as_ref().map(tutti::Request::outcome).transpose())?;
        self.settle(py)?;
        self.answer.give(py, status)
    }

    /// Takes back a receive that no message has matched and no thread waits for, and returns whether it has.
    fn cancel(&self, py: Python<'_>) -> bool {
        self.ask(py, |request| request.cancel())
    }

    fn __await__<'py>(this: Bound<'py, Self>) -> PyResult<Any<'py>> {
        crate::objects(this.py())?.call_method1("completion", (this,))?.call_method0("__await__")
    }
}

impl Drop for Request {
    /// The call must be over before its arrays are let go.
    fn drop(&mut self) {
        let inner = lock(&self.inner).take();
        Python::attach(|py| _ = wait(py, || Ok(inner.map(drop))));
    }
}

/// Lends `act` the calls of some requests, without the GIL.
fn with_all<T: Send>(
    py: Python<'_>,
    requests: &[Py<Request>],
    act: impl FnOnce(&[&tutti::Request<'static>]) -> T + Send,
) -> PyResult<T> {
    let acted = wait(py, || {
        let locked = requests.iter().map(|request| request.get().unless_busy()).collect::<Option<Vec<_>>>();
        Ok(locked.map(|locked| act(&Vec::from_iter(locked.iter().flat_map(|inner| inner.as_ref())))))
    })?;
    acted.ok_or_else(|| misuse("a request is listed twice, or another thread waits for it"))
}

/// Waits until one of the requests is over, and returns its index, or None if there are none.
#[pyfunction]
pub(crate) fn wait_any(py: Python<'_>, requests: Vec<Py<Request>>) -> PyResult<Option<usize>> {
    with_all(py, &requests, |requests| tutti::wait_any(requests))
}

/// Waits for all of the requests, and returns what each one's `wait` does.
#[pyfunction]
pub(crate) fn wait_all(py: Python<'_>, requests: Vec<Py<Request>>) -> PyResult<Vec<Py<PyAny>>> {
    with_all(py, &requests, |requests| tutti::wait_all(requests))?.map_err(raise)?;
    requests.iter().map(|request| request.get().wait(py)).collect()
}
