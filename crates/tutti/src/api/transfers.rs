//! The safe sends and receives.

use tutti_base::op::HostRequest;
use tutti_base::{Error, Result};
use tutti_plan::p2p::Selector;

use super::buffer::units;
use super::on::Sink;
use super::status::selector;
use super::{Element, Host, Input, On, Output, Queue, Source, Status, Tag, call as raw};
use crate::Communicator;

#[inline]
fn send_of<T: Element>(input: *const [T], to: usize) -> raw::Call<'static> {
    raw::Call::send(input.cast(), input.len() * units::<T>(), T::DTYPE, to).with_element_bytes(size_of::<T>())
}

#[inline]
fn receive_of<T: Element>(output: *mut [T], from: Source, tag: Tag) -> raw::Call<'static> {
    raw::Call::receive_tagged(output.cast(), output.len() * units::<T>(), T::DTYPE, from, tag)
        .with_element_bytes(size_of::<T>())
}

impl<'a, Q: Queue> On<'_, 'a, Q> {
    /// Sends the input to rank `to`, which must [`receive`](Self::receive) as many elements of the same type.
    ///
    /// A pair's sends and receives are matched in order. A send of up to 64 KiB completes without its receive, as long as no more than
    /// that is waiting to be received. A larger one waits for it, so a ring of those needs [`Self::send_receive`].
    #[inline]
    pub fn send<T: Element>(self, input: &'a (impl Input<T, Q> + ?Sized), to: usize) -> Result<()> {
        let (input, reading) = input.lend(self.queue);
        self.submit(send_of(input, to), reading)
    }

    /// A [`send`](Self::send) that completes only once its receive has begun, however small it is. It is `MPI_Ssend`.
    #[inline]
    pub fn send_synchronous<T: Element>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        to: usize,
    ) -> Result<()> {
        let (input, reading) = input.lend(self.queue);
        self.submit(send_of(input, to).synchronous(), reading)
    }

    /// Fills the output with the next that rank `from` [`send`](Self::send)s to this one.
    #[inline]
    pub fn receive<T: Element>(
        self,
        output: &'a mut (impl Output<T, Q> + ?Sized),
        from: usize,
    ) -> Result<()> {
        let (output, writing) = output.lend_mut(self.queue);
        self.submit(receive_of(output, from.into(), Tag::Is(0)), writing)
    }

    /// A send and a receive that progress together, so that ranks in a ring do not wait for each other.
    #[inline]
    pub fn send_receive<T: Element, U: Element>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        to: usize,
        output: &'a mut (impl Output<U, Q> + ?Sized),
        from: usize,
    ) -> Result<()> {
        let ((input, reading), (output, writing)) = (input.lend(self.queue), output.lend_mut(self.queue));
        self.submit_both(
            [send_of(input, to), receive_of(output, from.into(), Tag::Is(0))],
            (reading, writing),
        )
    }
}

/// Only the host has these. In a [`Request`](crate::Request), waiting gives a receive's [`Status`].
impl<'a> On<'_, 'a, Host> {
    /// A [`send`](Self::send) with a tag. A receive can take it ahead of earlier messages with other tags.
    #[inline]
    pub fn send_tagged<T: Element>(
        self,
        input: &'a (impl Input<T, Host> + ?Sized),
        to: usize,
        tag: u32,
    ) -> Result<()> {
        let (input, reading) = input.lend(self.queue);
        self.submit(send_of(input, to).with_tag(tag), reading)
    }

    /// [`Self::send_synchronous`] with a tag.
    #[inline]
    pub fn send_synchronous_tagged<T: Element>(
        self,
        input: &'a (impl Input<T, Host> + ?Sized),
        to: usize,
        tag: u32,
    ) -> Result<()> {
        let (input, reading) = input.lend(self.queue);
        self.submit(send_of(input, to).with_tag(tag).synchronous(), reading)
    }

    /// Fills the output with the oldest message that has this source and this tag. Either may be `Any`.
    #[inline]
    pub fn receive_tagged<T: Element>(
        self,
        output: &'a mut (impl Output<T, Host> + ?Sized),
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<()> {
        let (output, writing) = output.lend_mut(self.queue);
        self.submit(receive_of(output, from.into(), tag.into()), writing)
    }

    /// [`Self::receive_tagged`] of a message that may be shorter than the output. The rest of that is left as it is.
    #[inline]
    pub fn receive_up_to<T: Element>(
        self,
        output: &'a mut (impl Output<T, Host> + ?Sized),
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<()> {
        let (output, writing) = output.lend_mut(self.queue);
        self.submit(receive_of(output, from.into(), tag.into()).or_shorter(), writing)
    }
}

/// These return when they are complete.
impl Communicator {
    /// [`On::receive_tagged`] on host memory.
    ///
    /// ```
    /// use tutti::{Source, Tag};
    ///
    /// tutti::spawn(3, |comm| {
    ///     if comm.rank() > 0 {
    ///         return comm.send_tagged(&[10 * comm.rank()], 0, 7);
    ///     }
    ///     for _ in 1..3 {
    ///         let mut value = 0usize;
    ///         let status = comm.receive_tagged(&mut value, Source::Any, Tag::Any)?;
    ///         assert_eq!((value, status.tag), (10 * status.source, 7));
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn receive_tagged<'a, T: Element>(
        &'a self,
        output: &'a mut (impl Output<T, Host> + ?Sized),
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Status> {
        let mut status = Status::of_rank(self.rank());
        On::new(self, &Host, Sink::Status(&mut status)).receive_tagged(output, from, tag).map(|()| status)
    }

    /// [`On::receive_up_to`] on host memory.
    #[inline]
    pub fn receive_up_to<'a, T: Element>(
        &'a self,
        output: &'a mut (impl Output<T, Host> + ?Sized),
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Status> {
        let mut status = Status::of_rank(self.rank());
        On::new(self, &Host, Sink::Status(&mut status)).receive_up_to(output, from, tag).map(|()| status)
    }

    /// Receives a message of any length into a new vector. Unlike a probe and then a receive, it is safe beside other threads.
    pub fn receive_vec<T: Element>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<(Vec<T>, Status)> {
        let (from, tag, mut data) = (from.into(), tag.into(), Vec::<T>::new());
        let (_, id) = self.p2p().probe(self.selector(from, tag)?, |envelope| {
            let count = (envelope.bytes() as usize).checked_div(size_of::<T>()).unwrap_or(0);
            let no_memory =
                |why| Error::out_of_memory(format!("no room for a message of {count} elements: {why}"));
            data.try_reserve_exact(count).map_err(no_memory)?;
            let call = receive_of(std::ptr::slice_from_raw_parts_mut(data.as_mut_ptr(), count), from, tag);
            // SAFETY: the vector has room, and is not touched before the receive is over.
            Ok(Some(unsafe { HostRequest::new(call.request(self.rank(), self.size())?) }))
        })?;
        let finished = self.p2p().finish(id.ok_or_else(|| Error::usage("the receive was not started"))?)?;
        let status = Status::of(finished.envelope, Some(size_of::<T>()));
        // SAFETY: the receive has filled so many elements, from a message of their type.
        unsafe { data.set_len(status.count) };
        Ok((data, status))
    }

    /// Waits for a host message that a receive with this source and this tag would take, and leaves it for that.
    pub fn probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Status> {
        let (envelope, _) = self.p2p().probe(self.selector(from.into(), tag.into())?, |_| Ok(None))?;
        Ok(Status::of(envelope, None))
    }

    /// [`Self::probe`], which does not wait.
    pub fn try_probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Option<Status>> {
        let envelope = self.p2p().try_probe(self.selector(from.into(), tag.into())?)?;
        Ok(envelope.map(|envelope| Status::of(envelope, None)))
    }

    /// Whether a rank has sent this one a host message that no receive has matched. It does not wait.
    pub fn has_send_from(&self, rank: usize) -> bool {
        self.try_probe(rank, Tag::Any).is_ok_and(|status| status.is_some())
    }

    fn selector(&self, from: Source, tag: Tag) -> Result<Selector> {
        match from {
            Source::Rank(rank) if rank >= self.size() => {
                let why =
                    format!("the peer {rank} is not one of the {} ranks; they count from 0", self.size());
                Err(Error::refusal("probe", self.rank(), why))
            }
            _ => Ok(selector(from, tag)),
        }
    }
}
