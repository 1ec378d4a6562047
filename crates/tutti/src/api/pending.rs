//! Non-blocking calls that own their buffers.

use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll, ready};

use tutti_base::{Error, Result};

use super::on::Sink;
use super::request::HostCall;
use super::{Host, On, Request, Status};
use crate::Communicator;

/// A host call that is under way, and owns its buffers until it is over. It is a [`Request`] that gives those back.
///
/// Dropping it cancels a receive that no message has matched, and waits for any other call. Forgetting it leaks the buffers.
#[must_use = "dropping this waits for the call or cancels it, and loses its error"]
pub struct Pending<B> {
    /// A box, which is not touched while the call may use what it holds.
    buffers: Option<NonNull<B>>,
    request: Request<'static>,
}

// SAFETY: it owns the buffers.
unsafe impl<B: Send> Send for Pending<B> {}

impl<B> Unpin for Pending<B> {}

impl<B> Pending<B> {
    /// Whether [`Self::wait`] would return at once.
    pub fn is_done(&mut self) -> bool {
        self.request.is_done()
    }

    /// Waits for the call, and gives the buffers back if it succeeded.
    pub fn wait(self) -> Result<B> {
        self.wait_with_status().map(|(buffers, _)| buffers)
    }

    /// [`Self::wait`], which also tells what a receive has taken.
    pub fn wait_with_status(mut self) -> Result<(B, Status)> {
        let status = self.request.outcome()?;
        Ok((self.take_buffers()?, status))
    }

    /// Waits for the call, and gives the buffers back however it went.
    ///
    /// # Panics
    /// If it has been awaited to its end, which gives them back too.
    pub fn settle(mut self) -> (B, Result<()>) {
        let outcome = self.request.outcome().map(drop);
        (self.take_buffers().expect("a future that is ready is not used again"), outcome)
    }

    /// See [`Request::cancel`]. [`Self::settle`] then gives the buffers back.
    pub fn cancel(&self) -> bool {
        self.request.cancel()
    }

    /// The call must be over.
    fn take_buffers(&mut self) -> Result<B> {
        let buffers = self
            .buffers
            .take()
            .ok_or_else(|| Error::usage("this call has given its buffers back already"))?;
        // SAFETY: only this takes the box, and the call is over.
        Ok(*unsafe { Box::from_raw(buffers.as_ptr()) })
    }
}

impl<B> Future for Pending<B> {
    type Output = Result<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        ready!(Pin::new(&mut self.request).poll(context))?;
        Poll::Ready(self.take_buffers())
    }
}

impl<B> AsRef<Request<'static>> for Pending<B> {
    fn as_ref(&self) -> &Request<'static> {
        &self.request
    }
}

impl<B> Drop for Pending<B> {
    fn drop(&mut self) {
        if self.buffers.is_some() {
            self.request.started.abandon();
            drop(self.take_buffers());
        }
    }
}

impl<B> std::fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

impl Communicator {
    /// Starts the host call that `call` makes on `buffers`, and returns at once. Any error comes from waiting.
    ///
    /// Collectives run in the order that they were made, blocking or not. Sends and receives all progress together.
    ///
    /// ```
    /// use tutti::Op;
    ///
    /// tutti::spawn(2, |comm| {
    ///     let pending = comm.start(vec![1.0; 4], |on, data| on.all_reduce_in_place(data, Op::Sum));
    ///     // Other work goes here.
    ///     assert_eq!(pending.wait()?, [2.0; 4]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    ///
    /// The call can borrow nothing that might end before it does. For that, use a [scope](Self::scope).
    ///
    /// ```compile_fail,E0521
    /// # fn f(comm: &tutti::Communicator, mine: &[u8]) {
    /// let pending = comm.start((), |on, _| on.send(mine, 1));
    /// # }
    /// ```
    pub fn start<B: Send + 'static>(
        &self,
        buffers: B,
        call: impl for<'a> FnOnce(On<'_, 'a, Host>, &'a mut B) -> Result<()>,
    ) -> Pending<B> {
        /// Frees the box if `call` panics.
        struct Unstarted<B>(NonNull<B>);
        impl<B> Drop for Unstarted<B> {
            fn drop(&mut self) {
                // SAFETY: no call has the box.
                drop(unsafe { Box::from_raw(self.0.as_ptr()) });
            }
        }
        let (mut buffers, mut later) = (NonNull::from(Box::leak(Box::new(buffers))), HostCall::default());
        let unstarted = Unstarted(buffers);
        // SAFETY: the box is ours. The call can borrow only from it, and the `Pending` keeps it until the call is over.
        let made = call(On::new(self, &Host, Sink::Later(&mut later)), unsafe { buffers.as_mut() });
        std::mem::forget(unstarted);
        Pending { buffers: Some(buffers), request: Request::on_host(self, made.map(|()| later)) }
    }
}
