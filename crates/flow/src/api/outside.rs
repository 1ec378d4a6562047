//! Data that the graph shares with code outside it.

use std::borrow::Cow;

use tutti::{Output, Queue, raw};
use tutti_hal::Event;

use super::{Accesses, Context, Data, Task};
use crate::gpu::Gpu;
use crate::plan::{Origin, Request};
use crate::{Element, Error, Place, Result};

pub(super) trait Loan {}
impl<T> Loan for T {}

/// A stream of the caller's.
#[derive(Clone, Copy)]
struct OutsideStream(&'static Gpu, tutti_hal::Stream);

impl OutsideStream {
    /// None for the host. It must not outlast the queue.
    fn of(queue: &impl Queue) -> Result<Option<Self>> {
        let raw::Queue::Stream(stream) = queue.raw() else { return Ok(None) };
        // SAFETY: a queue's stream is live.
        let stream = unsafe { tutti_hal::Stream::from_raw(stream) };
        Ok(Some(Self(Gpu::get(queue.device().map_or_else(|| stream.device(), Ok)?)?, stream)))
    }

    /// An event after its work so far.
    fn mark(self) -> Result<Event> {
        let (_current, event) = (self.0.device.enter()?, Event::new(self.0.device)?);
        if tutti_hal::Capture::of(self.0.device, self.1)?.is_some() {
            return Err(Error::refusal("the stream is being captured"));
        }
        Ok(event.record(self.1).map(|()| event)?)
    }

    fn follow(self, event: &Event) -> Result<()> {
        let _current = self.0.device.enter()?;
        Ok(self.1.wait(event)?)
    }
}

impl<'env> Context<'env> {
    /// Data with the value of some GPU memory, such as a cudarc slice or a part of a symmetric heap, after a stream's work so far.
    ///
    /// Tasks on that GPU use the memory itself, so a kernel can pass it to `tutti.cuh`. It has its last value once the context is finalized.
    pub fn gpu_data<T: Element, Q: Queue>(
        &self,
        name: impl Into<Cow<'static, str>>,
        stream: &'env Q,
        memory: &'env mut (impl Output<T, Q> + ?Sized),
    ) -> Result<Data<T>> {
        let name = name.into();
        let (elements, loan) = memory.lend_mut(stream);
        self.loans.borrow_mut().push(Box::new(loan));
        let refusal = |why| Error::refusal(format!("`{name}` {why}"));
        let stream = OutsideStream::of(stream)?.ok_or_else(|| refusal("is host memory; use `data`"))?;
        let (gpu, address) = (stream.0, elements.expose_provenance());
        let _current = gpu.device.enter()?;
        if !elements.is_empty() && tutti_hal::pointer::inspect(gpu.device, address)?.on_device != address {
            return Err(refusal("is not memory of its stream's GPU"));
        }
        let event = stream.mark()?;
        let data =
            self.declare(name, [elements.len(), 1, 1], Origin::Borrowed(Place::Gpu(gpu.ordinal), address));
        self.planner.borrow_mut().start_after(&data.handle, gpu, event);
        Ok(data)
    }
}

/// Runs its closure when it is dropped, even by a panic.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl<A: Accesses> Task<'_, '_, A> {
    /// *Freezes* the task's data, and lends it to `body` on the calling thread, for use outside the graph.
    ///
    /// With [`Host`](crate::Host), this waits for the data. With a stream, the views are on its GPU, and the stream waits; they are valid for
    /// the work that `body` adds to it. `body` may submit tasks, but one that would have to wait for it is refused.
    pub fn freeze<Q: Queue, R>(self, queue: &Q, body: impl FnOnce(A::Views<'_, Q>) -> R) -> Result<R> {
        let (planner, stream) = (&self.context.planner, OutsideStream::of(queue)?);
        let request = Request::new(
            self.name.clone(),
            stream.map_or(Place::Host, |stream| Place::Gpu(stream.0.ordinal)),
            self.uses(),
        );
        // This also refuses a stream that cannot serve.
        let ready = stream.map(OutsideStream::mark).transpose()?;
        let (frozen, slots, is_ready) = planner.borrow_mut().freeze(&request, ready.clone())?;
        let mut frozen = Some(frozen);
        let _unfreeze = Finally(|| {
            let mut planner = planner.borrow_mut();
            let done =
                stream.and_then(|stream| stream.mark().inspect_err(|error| planner.fail(error.clone())).ok());
            frozen.take().into_iter().for_each(|frozen| planner.unfreeze(frozen, done.clone()));
        });
        is_ready.recv().map_err(|_| self.context.why_not_computed().in_task(&self.name))?;
        stream.zip(ready).map(|(stream, ready)| stream.follow(&ready)).transpose()?;
        let slots = self.accesses.bind(&mut slots.into_iter());
        // SAFETY: the data is ready on the queue, and until it is unfrozen, no task is accepted that would race with the views.
        Ok(body(unsafe { A::views(&slots) }))
    }
}
