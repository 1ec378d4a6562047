//! A task between its declaration and its body.

use tutti::Communicator;

use super::{Accesses, Context};
use crate::error::Cause;
use crate::gpu::RawStream;
use crate::plan::{Request, Use};
use crate::run::{Name, Work};
use crate::{Few, Host, Place, Result, Stream};

mod sealed {
    pub trait Sealed {}
    impl Sealed for () {}
    impl<E> Sealed for Result<(), E> {}
}

/// What a body may return: `()`, or a `Result` whose error fails the task.
pub trait Outcome: sealed::Sealed {
    #[doc(hidden)]
    fn into_result(self) -> Result<(), Cause>;
}

impl Outcome for () {
    fn into_result(self) -> Result<(), Cause> {
        Ok(())
    }
}

impl<E: Into<Cause>> Outcome for Result<(), E> {
    fn into_result(self) -> Result<(), Cause> {
        self.map_err(Into::into)
    }
}

/// A task that lacks only its place and its body. It comes from [`Context::task`].
///
/// Each method submits it, and returns without waiting. An error from that is a refusal, which changes nothing. If the body
/// fails or panics, the tasks that need what it was to write do not run, and the error comes from finalizing.
#[must_use = "nothing is submitted until the task has a body"]
#[derive(Debug)]
pub struct Task<'c, 'env, A> {
    pub(super) context: &'c Context<'env>,
    pub(super) name: Name,
    pub(super) accesses: A,
}

impl<'env, A: Accesses> Task<'_, 'env, A> {
    /// Runs `body` on a thread of the pool.
    pub fn on_host<R: Outcome>(
        self,
        mut body: impl FnMut(A::Views<'_, Host>) -> R + Send + 'env,
    ) -> Result<()> {
        // SAFETY: the task is running, on the host.
        self.submit(Place::Host, 1, None, move |slots, _| body(unsafe { A::views(slots) }).into_result())
    }

    /// Has `body` enqueue work on a stream of a GPU, which follows the task's dependencies.
    ///
    /// It is called at once, unless the task waits for the host: then another thread calls it later. Outside a recording, it
    /// is dropped as soon as it returns.
    pub fn on_gpu<R: Outcome>(
        self,
        gpu: usize,
        mut body: impl FnMut(&Stream, A::Views<'_, Stream>) -> R + Send + 'env,
    ) -> Result<()> {
        self.submit(Place::Gpu(gpu), 1, None, move |slots, stream| {
            // SAFETY: the task is running, on this stream.
            body(&Stream::new(stream, gpu), unsafe { A::views(slots) }).into_result()
        })
    }

    pub(super) fn uses(&self) -> Few<Use<'_>> {
        let mut uses = Few::new();
        self.accesses.declare(&mut uses);
        uses
    }

    pub(super) fn submit(
        self,
        place: Place,
        parts: usize,
        comm: Option<&'env Communicator>,
        mut body: impl FnMut(&A::Slots, RawStream) -> Result<(), Cause> + Send + 'env,
    ) -> Result<()> {
        self.submit_work(place, parts, comm, |accesses, addresses| {
            let slots = accesses.bind(&mut addresses.iter());
            Box::new(move |stream| body(&slots, stream))
        })
    }

    /// `bind` is given the address of each use.
    pub(super) fn submit_work(
        self,
        place: Place,
        parts: usize,
        comm: Option<&'env Communicator>,
        bind: impl FnOnce(&A, &[usize]) -> Work<'env>,
    ) -> Result<()> {
        let mut uses = Few::new();
        self.accesses.declare(&mut uses);
        let request = Request { name: self.name, place, uses, parts, comm };
        self.context.planner.borrow_mut().submit(request, |addresses| {
            // SAFETY: the context waits until every step has been dropped, and a recording cannot outlive the context.
            unsafe { std::mem::transmute::<Work<'env>, Work<'static>>(bind(&self.accesses, addresses)) }
        })
    }
}
