//! A task between its declaration and its body.

use tutti::Communicator;

use super::{Accesses, Context};
use crate::error::Cause;
use crate::plan::{Request, Slot, Use};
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
        self.submit(Some(Place::Host), None, move |slots, _| body(unsafe { A::views(slots) }).into_result())
    }

    /// Has `body` enqueue work on a stream of a GPU, which follows the task's dependencies.
    ///
    /// It is called at once, unless the task waits for the host: then another thread calls it later. Outside a recording, it
    /// is dropped as soon as it returns.
    pub fn on_gpu<R: Outcome>(
        self,
        gpu: usize,
        body: impl FnMut(&Stream, A::Views<'_, Stream>) -> R + Send + 'env,
    ) -> Result<()> {
        self.on_stream(Some(Place::Gpu(gpu)), body)
    }

    /// [`Self::on_gpu`], on a GPU that the context chooses: by where the task's data lies, and how much it has given each GPU to do.
    ///
    /// It chooses among [GPUs of one model](crate::Config::gpus), so the choice changes no result. [`Stream::gpu`] tells it to the body.
    pub fn on_any_gpu<R: Outcome>(
        self,
        body: impl FnMut(&Stream, A::Views<'_, Stream>) -> R + Send + 'env,
    ) -> Result<()> {
        self.on_stream(None, body)
    }

    fn on_stream<R: Outcome>(
        self,
        place: Option<Place>,
        mut body: impl FnMut(&Stream, A::Views<'_, Stream>) -> R + Send + 'env,
    ) -> Result<()> {
        // SAFETY: the task is running, on this stream.
        self.submit(place, None, move |slots, stream| body(stream, unsafe { A::views(slots) }).into_result())
    }

    #[inline]
    pub(super) fn uses(&self) -> Few<Use<'_>> {
        let mut uses = Few::new();
        self.accesses.declare(&mut uses);
        uses
    }

    /// With no place, the context chooses a GPU. On the host, the body's stream is null.
    #[inline]
    pub(super) fn submit(
        self,
        place: Option<Place>,
        comm: Option<&'env Communicator>,
        mut body: impl FnMut(&A::Slots, &Stream) -> Result<(), Cause> + Send + 'env,
    ) -> Result<()> {
        let Self { context, name, accesses } = self;
        let mut request = Request {
            comm,
            is_placed_automatically: place.is_none(),
            ..Request::new(name, place.unwrap_or(Place::Host), Few::new())
        };
        accesses.declare(&mut request.uses);
        if place.is_none() {
            let gpu = context.planner.borrow_mut().choose_gpu(&request.uses);
            request.place = Place::Gpu(gpu.map_err(|error| error.in_task(&request.name))?);
        }
        let gpu = if let Place::Gpu(gpu) = request.place { gpu } else { 0 };
        context.submit(&request, |slots| {
            let slots = accesses.bind(slots);
            Box::new(move |stream| body(&slots, &Stream::new(stream, gpu)))
        })
    }
}

impl<'env> Context<'env> {
    /// `bind` is given the slot of each use.
    #[inline]
    pub(super) fn submit(
        &self,
        request: &Request<'_>,
        bind: impl FnOnce(&mut dyn Iterator<Item = Slot>) -> Work<'env>,
    ) -> Result<()> {
        self.planner.borrow_mut().submit(request, |slots| {
            // SAFETY: the context waits until every step has been dropped, and a recording cannot outlive the context.
            unsafe { std::mem::transmute::<Work<'env>, Work<'static>>(bind(slots)) }
        })
    }
}
