//! The safe collectives, written once for the host and for streams.

use std::ffi::c_void;

use tutti_plan::{Call, Collective, Op, Shape};

use super::{Element, Group, Host, Input, Output, Queue, raw};
use crate::{Communicator, Error, Result};

/// A collective, its operator and its root.
type Kind = (Collective, Option<Op>, usize);

const NAMES: [&str; 2] = ["input", "output"];

#[inline]
fn shapes((collective, ..): Kind) -> Result<[Shape; 2]> {
    collective.shapes().ok_or_else(|| Error::argument(format!("{collective} takes no buffers")))
}

/// A call about to be made on a queue. It comes from [`Communicator::on`] or [`Group::on`].
///
/// A buffer of *pieces* has an equal one for each rank, in rank order. An input is never changed. Where only the
/// root has some buffer, the other ranks' are ignored, and may be empty.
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

    /// Completes on no rank before all have reached it. On a stream it does not block the host.
    pub fn barrier(self) -> Result<()> {
        self.submit(raw::Call::barrier(), ())
    }

    /// A call with as many elements in each piece as a buffer of this shape and length has.
    #[inline]
    fn sized<T: Element>(
        &self,
        (collective, op, root): Kind,
        shape: Shape,
        name: &str,
        len: usize,
    ) -> Result<Call> {
        let (ranks, mut count) = (self.comm.size(), len);
        if shape.piece_for_each {
            count = len / ranks;
            if count * ranks != len {
                let why = format!(
                    "the {name} has {len} elements; it needs an equal piece for each of {ranks} ranks"
                );
                return Err(Error::argument(format!("{collective}: {why}")));
            }
        }
        Ok(Call { collective, count: count as u64, dtype: T::DTYPE, op, root })
    }

    #[inline]
    fn separate<T: Element>(
        self,
        kind: Kind,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<T, Q> + ?Sized),
    ) -> Result<()> {
        let ((input, reading), (output, writing)) = (input.lend(self.queue), output.lend_mut(self.queue));
        let (shapes, lens) = (shapes(kind)?, [input.len(), output.len()]);
        // One buffer that every rank has gives the count, and the other must fit it.
        let (measured, other) = if shapes[0].root_only { (1, 0) } else { (0, 1) };
        let call = self.sized::<T>(kind, shapes[measured], NAMES[measured], lens[measured])?;
        let needed =
            call.count.saturating_mul(if shapes[other].piece_for_each { self.comm.size() as u64 } else { 1 });
        if lens[other] as u64 != needed && (!shapes[other].root_only || self.comm.rank() == call.root) {
            let ([input, output], other) = (lens, NAMES[other]);
            let why =
                format!("the input has {input} elements and the output {output}; give the {other} {needed}");
            return Err(Error::argument(format!("{}: {why}", call.collective)));
        }
        self.submit(raw::Call::new(call, input.cast(), output.cast()), (reading, writing))
    }

    #[inline]
    fn in_place<T: Element>(self, kind: Kind, data: &'a mut (impl Output<T, Q> + ?Sized)) -> Result<()> {
        let ((data, writing), [input, output]) = (data.lend_mut(self.queue), shapes(kind)?);
        let call =
            self.sized::<T>(kind, if input.piece_for_each { input } else { output }, "buffer", data.len())?;
        let offsets = call.in_place_offsets(self.comm.rank()).unwrap_or_default();
        let [input, output] = offsets.map(|offset| data.cast::<c_void>().wrapping_byte_add(offset as usize));
        self.submit(raw::Call::new(call, input, output), writing)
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
}

/// Gives each collective its method on [`On`], and one on [`Communicator`] for host memory.
macro_rules! collectives {
    ($($(#[$doc:meta])* $name:ident = $how:ident$buffers:tt($($extra:ident: $type:ty),*) $kind:expr;)*) => {$(
        collectives!(@one $(#[$doc])* $name $how $buffers ($($extra: $type),*) $kind);
    )*};
    (@one $(#[$doc:meta])* $name:ident $how:ident [$($input:ident)? => $output:ident] ($($extra:ident: $type:ty),*) $kind:expr) => {
        impl<'a, Q: Queue> On<'_, 'a, Q> {
            $(#[$doc])*
            #[inline]
            pub fn $name<T: Element>(
                self,
                $($input: &'a (impl Input<T, Q> + ?Sized),)?
                $output: &'a mut (impl Output<T, Q> + ?Sized),
                $($extra: $type),*
            ) -> Result<()> {
                self.$how($kind, $($input,)? $output)
            }
        }

        impl Communicator {
            #[doc = concat!("[`On::", stringify!($name), "`] on host memory. It returns when it is complete.")]
            #[inline]
            pub fn $name<T: Element>(
                &self,
                $($input: &(impl Input<T, Host> + ?Sized),)?
                $output: &mut (impl Output<T, Host> + ?Sized),
                $($extra: $type),*
            ) -> Result<()> {
                self.on(&Host).$name($($input,)? $output, $($extra),*)
            }
        }
    };
}

collectives! {
    /// Combines all ranks' inputs, element by element, into every rank's output.
    all_reduce = separate[input => output](op: Op) (Collective::AllReduce, Some(op), 0);
    /// [`Self::all_reduce`], with one buffer as both input and output.
    all_reduce_in_place = in_place[=> data](op: Op) (Collective::AllReduce, Some(op), 0);
    /// Combines all ranks' inputs into the root's output.
    reduce = separate[input => output](op: Op, root: usize) (Collective::Reduce, Some(op), root);
    /// [`Self::reduce`] into the root's buffer. The others are left as they are.
    reduce_in_place = in_place[=> data](op: Op, root: usize) (Collective::Reduce, Some(op), root);
    /// Copies the root's input to every rank's output.
    broadcast = separate[input => output](root: usize) (Collective::Broadcast, None, root);
    /// Copies the root's buffer to every other rank's.
    broadcast_in_place = in_place[=> data](root: usize) (Collective::Broadcast, None, root);
    /// Combines piece `r` of all ranks' inputs into the output of rank `r`.
    reduce_scatter = separate[input => output](op: Op) (Collective::ReduceScatter, Some(op), 0);
    /// [`Self::reduce_scatter`] into this rank's own piece. The other pieces are left as they are.
    reduce_scatter_in_place = in_place[=> data](op: Op) (Collective::ReduceScatter, Some(op), 0);
    /// Copies the input of rank `r` to piece `r` of every rank's output.
    all_gather = separate[input => output]() (Collective::AllGather, None, 0);
    /// [`Self::all_gather`] from this rank's own piece.
    all_gather_in_place = in_place[=> data]() (Collective::AllGather, None, 0);
    /// Copies the input of rank `r` to piece `r` of the root's output.
    gather = separate[input => output](root: usize) (Collective::Gather, None, root);
    /// [`Self::gather`] from this rank's own piece. Every rank's buffer has all pieces.
    gather_in_place = in_place[=> data](root: usize) (Collective::Gather, None, root);
    /// Copies piece `r` of the root's input to the output of rank `r`.
    scatter = separate[input => output](root: usize) (Collective::Scatter, None, root);
    /// [`Self::scatter`] into this rank's own piece. Every rank's buffer has all pieces.
    scatter_in_place = in_place[=> data](root: usize) (Collective::Scatter, None, root);
    /// Copies piece `r` of the input of rank `s` to piece `s` of the output of rank `r`.
    all_to_all = separate[input => output]() (Collective::AllToAll, None, 0);
}
