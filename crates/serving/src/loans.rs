//! How the buffers of a safe call become raw ones.

use tutti::{Communicator, DType, Element, Error, Input, Output, Queue, Result};

use crate::buffer::Buffer;

trait Guard {}
impl<T> Guard for T {}

/// Keeps a call's buffers lent until it has been made.
pub(crate) struct Loans<'a, Q> {
    pub(crate) comm: &'a Communicator,
    queue: &'a Q,
    guards: Vec<Box<dyn Guard + 'a>>,
    pub(crate) may_capture: bool,
}

impl<'a, Q: Queue> Loans<'a, Q> {
    pub(crate) fn new(comm: &'a Communicator, queue: &'a Q) -> Self {
        Self { comm, queue, guards: Vec::new(), may_capture: false }
    }

    pub(crate) fn input<T: Element>(&mut self, buffer: &'a (impl Input<T, Q> + ?Sized)) -> Buffer {
        let (elements, guard) = buffer.lend(self.queue);
        self.keep(elements, guard)
    }

    pub(crate) fn output<T: Element>(&mut self, buffer: &'a mut (impl Output<T, Q> + ?Sized)) -> Buffer {
        let (elements, guard) = buffer.lend_mut(self.queue);
        self.keep(elements.cast_const(), guard)
    }

    fn keep<T, G: 'a>(&mut self, elements: *const [T], guard: G) -> Buffer {
        if std::mem::needs_drop::<G>() {
            self.guards.push(Box::new(guard));
        }
        Buffer::new(elements.cast::<T>(), elements.len() * size_of::<T>())
    }

    /// Refuses rows of `T`, unless that is `dtype`.
    pub(crate) fn check_type<T: Element>(&self, call: &str, dtype: DType) -> Result<()> {
        if T::DTYPE != dtype || !T::IS_NUMBERS {
            let why = format!("the rows must be of {dtype}, and these are of {}", std::any::type_name::<T>());
            return Err(Error::refusal(call, self.comm.rank(), why));
        }
        Ok(())
    }

    pub(crate) fn queue(&self) -> Result<tutti::raw::Queue> {
        self.comm.accept(self.queue, false).map(|()| self.queue.raw())
    }
}
