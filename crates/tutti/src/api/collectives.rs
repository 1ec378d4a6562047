//! The safe collectives, written once for the host and for streams.

use tutti_plan::Op;

use super::{Element, Group, Host, Input, Output, Queue, raw};
use crate::{Communicator, Error, Result};

/// A call about to be made on a queue. It comes from [`Communicator::on`] or [`Group::on`].
#[must_use = "nothing happens until a collective is called on this"]
pub struct On<'group, 'a, Q> {
    comm: &'a Communicator,
    queue: &'a Q,
    group: Option<&'group mut Group<'a>>,
    may_capture: bool,
}

impl<'group, 'a, Q: Queue> On<'group, 'a, Q> {
    pub(super) fn new(comm: &'a Communicator, queue: &'a Q, group: Option<&'group mut Group<'a>>) -> Self {
        Self { comm, queue, group, may_capture: false }
    }

    /// Lets this call be captured in a CUDA graph. Without it, a call on a capturing stream is refused, since the
    /// graph could outlive the buffers.
    ///
    /// # Safety
    /// The buffers must outlive every replay, and nothing else may use them in conflict with one.
    pub unsafe fn capturable(self) -> Self {
        Self { may_capture: true, ..self }
    }

    /// Combines all ranks' inputs, element by element, into every rank's output. The input is never changed.
    #[inline]
    pub fn all_reduce<T: Element>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<T, Q> + ?Sized),
        op: Op,
    ) -> Result<()> {
        let ((input, reading), (output, writing)) = (input.lend(self.queue), output.lend_mut(self.queue));
        if input.len() != output.len() {
            let (input, output) = (input.len(), output.len());
            let message = format!(
                "all_reduce: the input has {input} elements and the output {output}; make them equal"
            );
            return Err(Error::argument(message));
        }
        self.submit(
            raw::Call::all_reduce(input.cast(), output.cast(), input.len(), T::DTYPE, op),
            (reading, writing),
        )
    }

    /// [`Self::all_reduce`], with one buffer as both input and output.
    #[inline]
    pub fn all_reduce_in_place<T: Element>(
        self,
        data: &'a mut (impl Output<T, Q> + ?Sized),
        op: Op,
    ) -> Result<()> {
        let (data, writing) = data.lend_mut(self.queue);
        self.submit(
            raw::Call::all_reduce(data.cast_const().cast(), data.cast(), data.len(), T::DTYPE, op),
            writing,
        )
    }

    #[inline]
    fn submit(self, call: raw::Call, guards: impl Sized + 'a) -> Result<()> {
        self.comm.accept(self.queue, self.group.is_none())?;
        // SAFETY: the buffer traits keep the memory for as long as the guards live, and for work enqueued by then.
        // A group holds the borrows and the guards until it has launched.
        unsafe {
            match self.group {
                None => self.comm.submit_as(&call, self.queue.raw(), self.may_capture),
                Some(group) => group.add(self.comm, &call, self.queue.raw(), self.may_capture, guards),
            }
        }
    }
}

impl Communicator {
    /// Makes the next call on a CUDA stream. It is ordered on the stream, and returns without waiting for it.
    ///
    /// Calls on different streams run in the order that they were made. Threads that share a GPU may wait for
    /// each other on the host first: see `docs/gpu.md`.
    #[inline]
    pub fn on<'a, Q: Queue>(&'a self, queue: &'a Q) -> On<'a, 'a, Q> {
        On::new(self, queue, None)
    }

    /// [`On::all_reduce`] on host memory. It returns when the output is complete.
    #[inline]
    pub fn all_reduce<T: Element>(
        &self,
        input: &(impl Input<T, Host> + ?Sized),
        output: &mut (impl Output<T, Host> + ?Sized),
        op: Op,
    ) -> Result<()> {
        self.on(&Host).all_reduce(input, output, op)
    }

    /// [`On::all_reduce_in_place`] on host memory. It returns when the result is complete.
    #[inline]
    pub fn all_reduce_in_place<T: Element>(
        &self,
        data: &mut (impl Output<T, Host> + ?Sized),
        op: Op,
    ) -> Result<()> {
        self.on(&Host).all_reduce_in_place(data, op)
    }
}
