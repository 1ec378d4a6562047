//! Borrows a call's arrays. One that is contiguous is used where it lies, and any other through a copy that its library makes.

use pyo3::intern;
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::element::Element;
use crate::error::{bad_type, bad_value};
use crate::{Any, dlpack, interface, torch};
use tutti::raw::Queue;

pub(crate) struct Array {
    pub(crate) name: &'static str,
    pub(crate) address: usize,
    pub(crate) element: Element,
    pub(crate) shape: Vec<usize>,
    /// None for the host.
    pub(crate) gpu: Option<usize>,
    pub(crate) is_writable: bool,
    pub(crate) is_contiguous: bool,
}

impl Array {
    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// So many elements, counted in their `DType`.
    pub(crate) fn units(&self, elements: usize) -> usize {
        elements * (self.element.bytes / self.element.dtype.size())
    }

    /// The elements for each index of the first dimension.
    pub(crate) fn row(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    pub(crate) fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// Its addresses, if it is contiguous.
    pub(crate) fn bytes(&self) -> std::ops::Range<usize> {
        self.address..self.address + self.len() * self.element.bytes
    }

    pub(crate) fn pointer<T>(&self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

pub(crate) fn place(gpu: Option<usize>) -> String {
    gpu.map_or("the host".to_owned(), |gpu| format!("GPU {gpu}"))
}

pub(crate) fn queue(stream: Option<usize>) -> Queue {
    stream.map_or(Queue::Host, |stream| Queue::Stream(std::ptr::with_exposed_provenance_mut(stream)))
}

/// A call's stream: the one that was given, or else the current one of the first array whose library has one.
#[derive(Default)]
pub(crate) struct Stream {
    pub(crate) handle: Option<usize>,
    pub(crate) is_given: bool,
    /// Whether PyTorch need not be asked for its own.
    pub(crate) suits_torch: bool,
}

/// What keeps a call's memory.
#[derive(Default)]
pub(crate) struct Held {
    buffers: Vec<Buffer>,
    owners: Vec<Py<PyAny>>,
    /// Outputs, with their copies.
    pub(crate) copied: Vec<[Py<PyAny>; 2]>,
}

impl Held {
    /// Gives outputs that were copied their values.
    pub(crate) fn copy_back(py: Python<'_>, copied: &[[Py<PyAny>; 2]]) -> PyResult<()> {
        copied.iter().try_for_each(|[object, copy]| object.bind(py).set_item(py.Ellipsis(), copy))
    }
}

/// The arrays of one call, which stay valid while this lives.
#[derive(Default)]
pub(crate) struct Loan {
    pub(crate) stream: Stream,
    /// The first array's name and GPU.
    pub(crate) first: Option<(&'static str, Option<usize>)>,
    own_gpu: Option<usize>,
    pub(crate) held: Held,
}

impl Loan {
    pub(crate) fn on(stream: Option<&Any<'_>>, own_gpu: Option<usize>) -> PyResult<Self> {
        let handle = |stream: &Any<'_>| {
            let given = stream.call_method0("__cuda_stream__").and_then(|pair| pair.get_item(1));
            let given = given.or_else(|_| stream.getattr("cuda_stream")).or_else(|_| stream.getattr("ptr"));
            given
                .as_ref()
                .unwrap_or(stream)
                .extract()
                .map_err(|_| bad_type("stream", "is neither a CUDA stream nor its handle"))
        };
        let handle = stream.map(handle).transpose()?;
        let is_given = stream.is_some();
        Ok(Self { stream: Stream { handle, is_given, suits_torch: is_given }, own_gpu, ..Self::default() })
    }

    pub(crate) fn input(&mut self, name: &'static str, object: &Any<'_>) -> PyResult<Array> {
        self.borrow(name, object, false)
    }

    pub(crate) fn output(&mut self, name: &'static str, object: &Any<'_>) -> PyResult<Array> {
        self.borrow(name, object, true)
    }

    /// Where a call on these arrays runs. It refuses those of another GPU than the rank's.
    pub(crate) fn stream(&self) -> PyResult<Option<usize>> {
        let (name, gpu) = self.first.unwrap_or_default();
        if let Some((gpu, own)) = gpu.zip(self.own_gpu).filter(|(gpu, own)| gpu != own) {
            return Err(bad_value(name, format_args!("is on GPU {gpu}, but this rank has GPU {own}")));
        }
        Ok(gpu.map(|_| self.stream.handle.unwrap_or(0)))
    }

    /// Whether it is in host memory that cannot be written.
    pub(crate) fn is_read_only(&mut self, name: &'static str, object: &Any<'_>) -> PyResult<bool> {
        self.inspect(name, object).map(|array| !array.is_writable && array.gpu.is_none())
    }

    fn borrow(&mut self, name: &'static str, object: &Any<'_>, is_written: bool) -> PyResult<Array> {
        let array = self.inspect(name, object)?;
        match *self.first.get_or_insert((name, array.gpu)) {
            (first, gpu) if gpu != array.gpu => Err(bad_value(
                name,
                format_args!("is on {}, but `{first}` is on {}", place(array.gpu), place(gpu)),
            )),
            (_, None) if self.stream.is_given => {
                Err(bad_value(name, "is on the host, so the call takes no `stream`"))
            }
            _ if is_written && !array.is_writable => Err(bad_value(name, "is read-only")),
            _ if array.is_contiguous || array.len() == 0 => Ok(array),
            _ => self.borrow_copy(name, object, is_written),
        }
    }

    fn borrow_copy(&mut self, name: &'static str, object: &Any<'_>, is_written: bool) -> PyResult<Array> {
        if self.stream.is_given {
            return Err(bad_value(
                name,
                "is not contiguous, and would be copied on another stream than `stream`",
            ));
        }
        let no_copy = || bad_value(name, "is not contiguous, and has no `copy` method to make it so");
        let (object, copy) = match torch::contiguous(object)? {
            Some(both) => both,
            None => (object.clone(), object.getattr("copy").map_err(|_| no_copy())?.call0()?),
        };
        let array =
            Some(self.inspect(name, &copy)?).filter(|array| array.is_contiguous).ok_or_else(no_copy)?;
        self.held.copied.extend(is_written.then(|| [object.unbind(), copy.unbind()]));
        Ok(array)
    }

    fn inspect(&mut self, name: &'static str, object: &Any<'_>) -> PyResult<Array> {
        self.held.owners.push(object.clone().unbind());
        if let Some(array) = torch::inspect(name, object, &mut self.stream)? {
            return Ok(array);
        }
        let gpu = dlpack::gpu_of(name, object)?;
        if let Some(buffer) = gpu.is_none().then(|| Buffer::of(object)).flatten() {
            let array = buffer.describe(name)?;
            self.held.buffers.push(buffer);
            return Ok(array);
        }
        // DLPack names a GPU, but has fewer types.
        if gpu.is_none()
            && !object.is_instance_of::<crate::symmetric::Symmetric>()
            && let Some(array) = interface::inspect(name, object, &mut self.stream, self.own_gpu)?
        {
            return Ok(array);
        }
        if !object.hasattr(intern!(object.py(), "__dlpack__"))? {
            let class = object.get_type().name()?;
            return Err(bad_type(
                name,
                format_args!(
                    "is a {class} that offers neither DLPack nor the buffer protocol nor an array interface"
                ),
            ));
        }
        let (array, capsule) = dlpack::inspect(name, object, &mut self.stream.handle)?;
        self.held.owners.push(capsule.unbind());
        Ok(array)
    }
}
