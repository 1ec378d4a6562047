//! The edge at which a raw call is checked, and its buffers are lent.

use tutti_base::op::{DeviceRequest, HostRequest};
use tutti_base::{Error, Result};
use tutti_hal::Stream;

use super::request::HostCall;
use super::{Group, Queue, Request, Status, call as raw};
use crate::Communicator;

impl Communicator {
    /// Makes a call on raw pointers. A call on a stream may be captured in a CUDA graph.
    ///
    /// # Safety
    /// The pointers must be valid for the call's sizes, and the stream must be live. Until the call completes, in
    /// every replay of a graph too, nothing else may free or write the buffers, or read the output.
    #[inline]
    pub unsafe fn submit(&self, call: &raw::Call<'_>, queue: raw::Queue) -> Result<()> {
        // SAFETY: the caller's promise covers replays too.
        unsafe { self.submit_as(call, queue, true) }
    }

    /// [`Self::submit`] on the host, which also tells what a receive has taken.
    ///
    /// # Safety
    /// As for [`Self::submit`].
    #[inline]
    pub unsafe fn submit_with_status(&self, call: &raw::Call<'_>) -> Result<Status> {
        // SAFETY: the buffers are the caller's to lend, and the call is over when this returns.
        let request = unsafe { HostRequest::new(call.request(self.rank(), self.size())?) };
        if !request.call.collective.is_transfer() {
            return self.collective_on_host(&request).map(|()| Status::of_rank(self.rank()));
        }
        self.transfer_on_host(request).map(|envelope| Status::of(envelope, call.element_bytes))
    }

    /// Starts one call on raw pointers, or sends and receives that progress together, and returns at once. Any error comes from waiting.
    ///
    /// Dropping the request cancels a receive on the host that no message has matched, and waits for any other host call.
    ///
    /// # Safety
    /// As for [`Self::submit`]. A host call is complete once its request is over or has been dropped.
    pub unsafe fn submit_nonblocking(&self, calls: &[raw::Call<'_>], queue: raw::Queue) -> Request<'static> {
        let is_sound = calls.len() < 2 || calls.iter().all(|call| call.call.collective.is_transfer());
        let mut made = if is_sound {
            Ok(())
        } else {
            Err(Error::argument("only sends and receives can share a request"))
        };
        // SAFETY: the caller lends the buffers and the stream.
        unsafe {
            if queue == raw::Queue::Host {
                let mut later = HostCall::default();
                made = made.and_then(|()| calls.iter().try_for_each(|call| self.add_to(&mut later, call)));
                return Request::on_host(self, made.map(|()| later));
            }
            self.request_after(made.and_then(|()| self.submit_together(calls, queue, false)), queue)
        }
    }

    /// # Safety
    /// As for [`Self::submit`].
    #[inline]
    pub(crate) unsafe fn submit_as(
        &self,
        call: &raw::Call<'_>,
        queue: raw::Queue,
        may_capture: bool,
    ) -> Result<()> {
        let request = call.request(self.rank(), self.size())?;
        // SAFETY: the caller lends the buffers and the stream until the call completes, which on the host is when this returns.
        unsafe {
            match queue {
                raw::Queue::Host if request.call.collective.is_transfer() => {
                    self.transfer_on_host(HostRequest::new(request)).map(drop)
                }
                raw::Queue::Host => self.collective_on_host(&HostRequest::new(request)),
                raw::Queue::Stream(stream) => {
                    self.call_on_stream(DeviceRequest::new(request), Stream::from_raw(stream), may_capture)
                }
            }
        }
    }

    /// Makes calls as a group does. Unlike in one, the first call on a stream attaches.
    ///
    /// # Safety
    /// As for [`Self::submit`].
    #[doc(hidden)]
    pub unsafe fn submit_together(
        &self,
        calls: &[raw::Call<'_>],
        queue: raw::Queue,
        may_capture: bool,
    ) -> Result<()> {
        // SAFETY: the caller lends the buffers and the stream.
        unsafe {
            if let [call] = calls {
                return self.submit_as(call, queue, may_capture);
            }
            if let raw::Queue::Stream(stream) = queue {
                self.gpu_for(Stream::from_raw(stream))?;
            }
            let mut group = Group::new();
            calls.iter().try_for_each(|call| group.add(self, call, queue, may_capture, ()))?;
            group.launch()
        }
    }

    /// # Safety
    /// The buffers must be lent until the request that is made of it is over.
    pub(super) unsafe fn add_to(&self, later: &mut HostCall, call: &raw::Call<'_>) -> Result<()> {
        // SAFETY: passed on.
        later.requests.push(unsafe { HostRequest::new(call.request(self.rank(), self.size())?) });
        later.element_bytes = call.element_bytes;
        Ok(())
    }

    /// The request of a call that has just been `made` on a queue.
    ///
    /// # Safety
    /// A stream must be live.
    pub(super) unsafe fn request_after(&self, made: Result<()>, queue: raw::Queue) -> Request<'static> {
        let raw::Queue::Stream(stream) = queue else {
            return Request::on_host(self, made.map(|()| HostCall::default()));
        };
        // SAFETY: passed on.
        Request::on_stream(self, made.and_then(|()| self.gpu()?.mark(unsafe { Stream::from_raw(stream) })))
    }

    /// Checks that a queue which knows its GPU is of this rank's. With `may_attach`, a rank that has none takes it.
    #[inline]
    #[doc(hidden)]
    pub fn accept(&self, queue: &impl Queue, may_attach: bool) -> Result<()> {
        queue.keep_alive(self.kept())?;
        match (queue.device(), self.device()) {
            (Some(device), None) if may_attach => self.attach(device),
            (Some(device), Some(own)) if device != own => Err(Error::argument(format!(
                "the stream is of GPU {device}; pass one of this rank's GPU {own}"
            ))),
            _ => Ok(()),
        }
    }
}
