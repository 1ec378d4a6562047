//! How a safe call becomes a raw one, for the host and for streams alike.

use std::ffi::c_void;

use tutti_base::{Error, Result};
use tutti_plan::{Collective, Reducer, Shape};

use super::buffer::units;
use super::call::{self as raw, Kind};
use super::checks::NAMES;
use super::request::HostCall;
use super::{Element, Group, Input, Output, Queue, Status};
use crate::Communicator;

#[inline]
fn shapes(Kind { collective, .. }: Kind<'_>) -> Result<[Shape; 2]> {
    collective.shapes().ok_or_else(|| Error::argument(format!("{collective} takes no buffers")))
}

/// The count of a call on `len` elements, which is in their `DTYPE` unless a user's operator knows them.
#[inline]
pub(super) fn count_of<T: Element>(how: Option<raw::Reduction<'_>>, len: usize) -> usize {
    if matches!(how.map(|how| how.reducer), Some(Reducer::Custom { .. })) { len } else { len * units::<T>() }
}

/// What becomes of a call.
pub(super) enum Sink<'group, 'a> {
    Now,
    Group(&'group mut Group<'a>),
    /// It is left here, to be started in the background.
    Later(&'group mut HostCall),
    /// It is made on the host now, and its status is left here.
    Status(&'group mut Status),
}

/// A call about to be made on a queue. It comes from [`Communicator::on`], [`Group::on`],
/// [`Communicator::start`] or a [`Scope`](crate::Scope).
///
/// A buffer of *shards* has an equal one for each rank, in rank order. An input is never changed. Where only the
/// root has some buffer, the other ranks' are ignored, and may be empty.
#[must_use = "nothing happens until a collective is called on this"]
pub struct On<'group, 'a, Q> {
    pub(super) comm: &'a Communicator,
    pub(super) queue: &'a Q,
    sink: Sink<'group, 'a>,
    may_capture: bool,
}

impl<'group, 'a, Q: Queue> On<'group, 'a, Q> {
    pub(super) fn new(comm: &'a Communicator, queue: &'a Q, sink: Sink<'group, 'a>) -> Self {
        Self { comm, queue, sink, may_capture: false }
    }

    /// Lets this call be captured in a CUDA graph. Without it, a call on a capturing stream is refused, since the
    /// graph could outlive the buffers.
    ///
    /// # Safety
    /// The buffers must outlive every replay, and nothing else may use them in conflict with one.
    pub unsafe fn capturable(self) -> Self {
        Self { may_capture: true, ..self }
    }

    #[cold]
    pub(super) fn refuse<T>(&self, collective: Collective, why: String) -> Result<T> {
        Err(Error::refusal(collective, self.comm.rank(), why))
    }

    /// The elements in each shard of a buffer of this shape and length.
    #[inline]
    fn shard(
        &self,
        Kind { collective, .. }: Kind<'_>,
        shape: Shape,
        name: &str,
        len: usize,
    ) -> Result<usize> {
        match self.comm.size() {
            _ if !shape.shard_for_each => Ok(len),
            ranks if len.is_multiple_of(ranks) => Ok(len / ranks),
            ranks => self.refuse(
                collective,
                format!("the {name} has {len} elements; it needs an equal shard for each of {ranks} ranks"),
            ),
        }
    }

    #[inline]
    pub(super) fn separate<T: Element, U: Element>(
        self,
        kind: Kind<'_>,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<U, Q> + ?Sized),
        guard: impl Sized + 'a,
    ) -> Result<()> {
        let ((input, reading), (output, writing)) = (input.lend(self.queue), output.lend_mut(self.queue));
        let shapes = shapes(kind)?;
        let lens = [input.len(), output.len()];
        // One buffer that every rank has gives the count, and the other must fit it.
        let (measured, other) = if shapes[0].root_only { (1, 0) } else { (0, 1) };
        let shard = self.shard(kind, shapes[measured], NAMES[measured], lens[measured])?;
        let needed = shard.saturating_mul(if shapes[other].shard_for_each { self.comm.size() } else { 1 });
        if lens[other] != needed && (!shapes[other].root_only || self.comm.rank() == kind.root) {
            let ([input, output], other) = (lens, NAMES[other]);
            return self.refuse(
                kind.collective,
                format!("the input has {input} elements and the output {output}; give the {other} {needed}"),
            );
        }
        let call =
            raw::Call::new(kind, input.cast(), output.cast(), count_of::<T>(kind.how, shard), T::DTYPE);
        self.submit(call, (reading, writing, guard))
    }

    #[inline]
    pub(super) fn in_place<T: Element>(
        self,
        kind: Kind<'_>,
        data: &'a mut (impl Output<T, Q> + ?Sized),
        guard: impl Sized + 'a,
    ) -> Result<()> {
        let ((data, writing), shapes) = (data.lend_mut(self.queue), shapes(kind)?);
        let shard = self.shard(
            kind,
            if shapes[0].shard_for_each { shapes[0] } else { shapes[1] },
            "buffer",
            data.len(),
        )?;
        let has_shards = shapes[0].shard_for_each || shapes[1].shard_for_each;
        let start =
            |shape: Shape| if has_shards && !shape.shard_for_each { self.comm.rank() * shard } else { 0 };
        let [input, output] =
            shapes.map(|shape| data.cast::<T>().wrapping_add(start(shape)).cast::<c_void>());
        self.submit(
            raw::Call::new(kind, input, output, count_of::<T>(kind.how, shard), T::DTYPE),
            (writing, guard),
        )
    }

    #[inline]
    pub(super) fn submit<Guards: 'a>(self, call: raw::Call<'_>, guards: Guards) -> Result<()> {
        self.comm.accept(self.queue, matches!(self.sink, Sink::Now))?;
        // SAFETY: the buffer traits keep the memory for as long as the guards live, and for work enqueued by then.
        // A group holds the borrows and the guards until it has launched, a `Pending` owns the buffers, and a scope waits for its calls.
        unsafe {
            match self.sink {
                Sink::Now => self.comm.submit_as(&call, self.queue.raw(), self.may_capture),
                Sink::Group(group) => group.add(self.comm, &call, self.queue.raw(), self.may_capture, guards),
                Sink::Later(_) if std::mem::needs_drop::<Guards>() => Err(refuse_guards()),
                Sink::Later(later) => self.comm.add_to(later, &call),
                Sink::Status(status) => self.comm.submit_with_status(&call).map(|made| *status = made),
            }
        }
    }

    /// [`Self::submit`] for a send and a receive. Either both are made, or neither.
    pub(super) fn submit_both<Guards: 'a>(self, calls: [raw::Call<'_>; 2], guards: Guards) -> Result<()> {
        let (comm, queue) = (self.comm, self.queue.raw());
        comm.accept(self.queue, matches!(self.sink, Sink::Now))?;
        // SAFETY: as in `submit`.
        unsafe {
            match self.sink {
                Sink::Now | Sink::Status(_) => comm.submit_together(&calls, queue, self.may_capture),
                Sink::Group(group) => {
                    let mut both = Group::new();
                    both.add(comm, &calls[0], queue, self.may_capture, guards)?;
                    both.add(comm, &calls[1], queue, self.may_capture, ()).map(|()| group.nest(both))
                }
                Sink::Later(_) if std::mem::needs_drop::<Guards>() => Err(refuse_guards()),
                Sink::Later(later) => calls
                    .iter()
                    .try_for_each(|call| comm.add_to(later, call))
                    .inspect_err(|_| later.requests.clear()),
            }
        }
    }
}

fn refuse_guards() -> Error {
    Error::argument("a buffer that is lent under a guard cannot be in a non-blocking call")
}

impl Communicator {
    /// Makes the next call on a CUDA stream. It is ordered on the stream, and returns without waiting for it.
    ///
    /// Calls on different streams run in the order that they were made. Threads that share a GPU may wait for
    /// each other on the host first: see `docs/gpu.md`.
    #[inline]
    pub fn on<'a, Q: Queue>(&'a self, queue: &'a Q) -> On<'a, 'a, Q> {
        On::new(self, queue, Sink::Now)
    }
}
