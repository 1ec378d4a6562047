//! Non-blocking calls that borrow their buffers.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use tutti_base::Result;
use tutti_base::sync::lock;

use super::on::Sink;
use super::request::{HostCall, Started, wait_for_transfers};
use super::{Host, On, Queue, Request};
use crate::Communicator;

/// Where host calls can go on in the background on borrowed buffers: see [`Communicator::scope`].
pub struct Scope<'scope, 'env: 'scope> {
    comm: &'env Communicator,
    started: Mutex<Vec<Arc<Started>>>,
    /// Neither lifetime may shrink or grow, as in `std::thread::Scope`.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl<'scope> Scope<'scope, '_> {
    /// Starts the host call that `call` makes, and returns at once. The scope's end waits for it, so the request may be dropped.
    pub fn start(&'scope self, call: impl FnOnce(On<'_, 'scope, Host>) -> Result<()>) -> Request<'scope> {
        let mut later = HostCall::default();
        let made = call(On::new(self.comm, &Host, Sink::Later(&mut later)));
        let mut started = lock(&self.started);
        if started.len() == started.capacity() {
            started.retain(|started| Arc::strong_count(started) > 1 || !started.is_told());
        }
        let request = Request::on_host(self.comm, made.map(|()| later));
        started.push(request.started.clone());
        request
    }
}

impl std::fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}

impl Communicator {
    /// Runs `body`, in which host calls can be started on borrowed buffers, and then waits for all of those.
    ///
    /// It returns the first error that `body` has not seen by waiting. If `body` fails or panics, receives that no message has
    /// matched are cancelled instead.
    ///
    /// ```
    /// tutti::spawn(2, |comm| {
    ///     let peer = 1 - comm.rank();
    ///     let mut row = [comm.rank() as f64; 6];
    ///     let (halo, own) = row.split_at_mut(1);
    ///     let sum = comm.scope(|scope| {
    ///         scope.start(|on| on.receive(halo, peer));
    ///         scope.start(|on| on.send(&own[4..], peer));
    ///         Ok(own.iter().sum::<f64>())
    ///     })?;
    ///     assert_eq!(sum + row[0], [1.0, 5.0][comm.rank()]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    ///
    /// A buffer must outlive the scope, and is borrowed until its end:
    ///
    /// ```compile_fail,E0597
    /// # fn f(comm: &tutti::Communicator) -> tutti::Result<()> {
    /// comm.scope(|scope| {
    ///     let mut data = [0u8; 4];
    ///     scope.start(|on| on.receive(&mut data, 1));
    ///     Ok(())
    /// })
    /// # }
    /// ```
    pub fn scope<'env, T>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        /// A forgotten request still holds its call, so that is not left to its drop.
        struct Ending<'a>(&'a Mutex<Vec<Arc<Started>>>);
        impl Drop for Ending<'_> {
            fn drop(&mut self) {
                lock(self.0).drain(..).for_each(|started| started.abandon());
            }
        }
        let scope = Scope { comm: self, started: Mutex::default(), lifetimes: PhantomData };
        let ending = Ending(&scope.started);
        let value = body(&scope)?;
        let started = lock(ending.0);
        wait_for_transfers(started.iter().map(|started| &**started));
        started.iter().try_for_each(|started| started.wait_if_untold())?;
        Ok(value)
    }

    /// Makes a call on a stream, and returns a request that is over once the call has completed there. Any error comes from waiting.
    ///
    /// ```no_run
    /// # fn f(comm: &tutti::Communicator) -> Result<(), Box<dyn std::error::Error>> {
    /// let stream = tutti::cudarc::driver::CudaContext::new(comm.rank())?.new_stream()?;
    /// let mut data = stream.alloc_zeros::<f32>(1024)?;
    /// let request = comm.start_on(&stream, |on| on.all_reduce_in_place(&mut data, tutti::Op::Sum));
    /// request.wait()?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn start_on<'a, Q: Queue>(
        &'a self,
        queue: &'a Q,
        call: impl FnOnce(On<'_, 'a, Q>) -> Result<()>,
    ) -> Request<'static> {
        let made = call(self.on(queue));
        // SAFETY: a queue keeps its stream alive.
        unsafe { self.request_after(made, queue.raw()) }
    }
}
