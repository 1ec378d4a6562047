//! The context, and recordings of its tasks.

use std::borrow::Cow;
use std::cell::RefCell;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc;

use super::outside::Loan;
use super::{Accesses, Data, Extent, Task, Token, View};
use crate::plan::{Origin, Planner, Recorded, Settings};
use crate::{Element, Error, Place, Result};

/// The settings of a [`Context`].
#[derive(Clone, Debug, Default)]
pub struct Config(Settings);

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives the context a pool of its own. Otherwise all contexts share one, with a thread for each core.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self(Settings { threads: Some(threads), ..self.0 })
    }

    /// Keeps a picture for [`Context::dot`], which takes memory for every task.
    #[must_use]
    pub fn draw(self, draws: bool) -> Self {
        Self(Settings { draws, ..self.0 })
    }

    /// Times each step for [`Context::trace`], which takes memory for every task, and two events for each on a GPU.
    #[must_use]
    pub fn trace(self, traces: bool) -> Self {
        Self(Settings { traces, ..self.0 })
    }

    /// The most bytes that the context allocates on each GPU. Beyond that, as when a GPU is full, the data that was used least recently
    /// moves to pinned host memory.
    #[must_use]
    pub fn gpu_memory_limit(self, bytes: usize) -> Self {
        Self(Settings { memory_limit: Some(bytes), ..self.0 })
    }

    /// The GPUs that [`Task::on_any_gpu`] chooses among, which must be of one model. Otherwise it takes all that are of GPU 0's.
    #[must_use]
    pub fn gpus(self, gpus: impl IntoIterator<Item = usize>) -> Self {
        Self(Settings { gpus: Some(gpus.into_iter().collect()), ..self.0 })
    }

    /// [`Context::run`], with these settings.
    pub fn run<'env, R>(&self, body: impl FnOnce(&Context<'env>) -> Result<R>) -> Result<R> {
        let (outcome, finalized) = self.run_and_finalize(body)?;
        let spoiled = finalized.as_ref().err().map_or(Vec::new(), |error| error.spoiled_data().to_vec());
        outcome.map_err(|error| error.spoiling(spoiled)).and_then(|result| finalized.map(|()| result))
    }

    /// [`Context::try_run`], with these settings.
    pub fn try_run<'env, R, E: From<Error>>(
        &self,
        body: impl FnOnce(&Context<'env>) -> Result<R, E>,
    ) -> Result<R, E> {
        let (outcome, finalized) = self.run_and_finalize(body)?;
        outcome.and_then(|result| Ok(finalized.map(|()| result)?))
    }

    fn run_and_finalize<'env, R>(&self, body: impl FnOnce(&Context<'env>) -> R) -> Result<(R, Result<()>)> {
        if self.0.threads == Some(0) {
            return Err(Error::refusal("a context needs at least one thread"));
        }
        let context = Context {
            planner: RefCell::new(Planner::new(&self.0)?),
            loans: RefCell::default(),
            env: PhantomData,
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&context)));
        let finalized = context.planner.into_inner().finalize();
        Ok((outcome.unwrap_or_else(|panic| resume_unwind(panic)), finalized))
    }
}

/// Takes tasks in program order, and runs each once those that it depends on have.
///
/// Its data and tasks can borrow whatever lives for `'env`, which outlasts it:
///
/// ```compile_fail,E0597
/// tutti_flow::Context::run(|flow| {
///     let mut gone_too_soon = vec![0; 4];
///     flow.data("x", &mut gone_too_soon);
///     Ok(())
/// });
/// ```
pub struct Context<'env> {
    pub(super) planner: RefCell<Planner>,
    /// What keeps the GPU memory of its data lent. It outlasts the planner.
    pub(super) loans: RefCell<Vec<Box<dyn Loan + 'env>>>,
    /// Invariant, so that it cannot be shortened to fit a shorter borrow.
    env: PhantomData<&'env mut &'env ()>,
}

impl<'env> Context<'env> {
    /// Calls `body` with a new context, and then *finalizes* that: it waits for all tasks, and writes data back to the host
    /// memory that it came from. It does so even if `body` fails or panics.
    ///
    /// The error is `body`'s, or else that of the earliest task that failed.
    pub fn run<R>(body: impl FnOnce(&Self) -> Result<R>) -> Result<R> {
        Config::new().run(body)
    }

    /// [`Self::run`] for a body with an error type of its own.
    ///
    /// ```
    /// let parsed = tutti_flow::Context::try_run(|flow| -> Result<_, Box<dyn std::error::Error>> {
    ///     let (value, data) = ("7".parse()?, flow.empty::<u32>("data", 1));
    ///     flow.task("set", data.write()).on_host(move |mut data| data[0] = value)?;
    ///     Ok(flow.fetch(&data)?)
    /// });
    /// assert_eq!(parsed.unwrap(), [7]);
    /// ```
    pub fn try_run<R, E: From<Error>>(body: impl FnOnce(&Self) -> Result<R, E>) -> Result<R, E> {
        Config::new().try_run(body)
    }

    pub(super) fn declare<T: Element>(
        &self,
        name: Cow<'static, str>,
        shape: [usize; 3],
        origin: Origin,
    ) -> Data<T> {
        let bytes = shape.into_iter().fold(size_of::<T>(), usize::saturating_mul);
        Data::new(self.planner.borrow_mut().declare(name, bytes, size_of::<T>(), origin), shape)
    }

    /// Data with the value of some host memory, which has its last value once the context is finalized.
    pub fn data<T: Element>(&self, name: impl Into<Cow<'static, str>>, memory: &'env mut [T]) -> Data<T> {
        self.declare(
            name.into(),
            [memory.len(), 1, 1],
            Origin::Borrowed(Place::Host, memory.as_mut_ptr() as usize),
        )
    }

    /// Data that tasks can only read.
    pub fn constant<T: Element>(&self, name: impl Into<Cow<'static, str>>, memory: &'env [T]) -> Data<T> {
        self.declare(name.into(), [memory.len(), 1, 1], Origin::Constant(memory.as_ptr() as usize))
    }

    /// Data from a shape alone. It has no value until a task writes it, and no memory at a place until one uses it there.
    pub fn empty<T: Element>(&self, name: impl Into<Cow<'static, str>>, shape: impl Extent) -> Data<T> {
        self.declare(name.into(), shape.padded(), Origin::Shape)
    }

    /// Something to order tasks by, with no data.
    pub fn token(&self, name: impl Into<Cow<'static, str>>) -> Token {
        Token(self.planner.borrow_mut().declare(name.into(), 0, 0, Origin::Token))
    }

    /// Begins a task. Its body gets a view for each access, in the same arrangement.
    pub fn task<A: Accesses>(&self, name: impl Into<Cow<'static, str>>, accesses: A) -> Task<'_, 'env, A> {
        Task { context: self, name: name.into(), accesses }
    }

    /// Waits for all tasks so far, and returns the error of the earliest that has failed. The error stays.
    pub fn wait(&self) -> Result<()> {
        self.planner.borrow_mut().wait()
    }

    /// Waits for some data's present value, and for no other task.
    pub fn fetch<T: Element>(&self, data: &Data<T>) -> Result<Vec<T>> {
        self.planner.borrow().refuse_while_recording("fetch")?;
        let (reply, value) = mpsc::channel();
        self.planner.borrow_mut().set_fetching(true);
        let submitted =
            self.task("fetch", data.read()).on_host(move |view: View<'_, T>| _ = reply.send(view.to_vec()));
        self.planner.borrow_mut().set_fetching(false);
        submitted?;
        value
            .recv()
            .map_err(|_| self.why_not_computed().about(format_args!("`{}` was not computed", data.name())))
    }

    /// Only a failure stops a task, and that was noted before.
    pub(super) fn why_not_computed(&self) -> Error {
        self.planner.borrow().failure().err().unwrap_or_else(|| Error::refusal("it has no value"))
    }

    /// Records the tasks that `body` submits, and runs none of them. GPU tasks are captured in CUDA graphs, so their bodies are
    /// called now, once. The bodies of host tasks are called in each replay.
    pub fn record(&self, body: impl FnOnce() -> Result<()>) -> Result<Recording<'_, 'env>> {
        self.planner.borrow().refuse_while_recording("record")?;
        let recorded = self.draft(body, Planner::end_recording);
        Ok(Recording { context: self, recorded: recorded? })
    }

    /// Records the tasks that `body` submits. Even if that panics, `end` is called with how it went.
    pub(super) fn draft<R>(
        &self,
        body: impl FnOnce() -> Result<()>,
        end: impl FnOnce(&mut Planner, Result<()>) -> Result<R>,
    ) -> Result<R> {
        self.planner.borrow_mut().begin_draft();
        let outcome = catch_unwind(AssertUnwindSafe(body));
        let told = outcome.as_ref().map_or_else(|_| Err(Error::refusal("it panicked")), Clone::clone);
        let ended = end(&mut self.planner.borrow_mut(), told);
        let _ = outcome.unwrap_or_else(|panic| resume_unwind(panic));
        ended
    }

    /// Waits for all tasks so far, and returns when each ran, as JSON that Perfetto opens. It needs [`Config::trace`].
    ///
    /// Each place has a track for each of its threads or streams, with copies, merges and collectives beside the tasks.
    pub fn trace(&self) -> Result<String> {
        self.planner.borrow_mut().trace()
    }

    /// The tasks so far and their dependencies, for Graphviz. It needs [`Config::draw`].
    pub fn dot(&self) -> Result<String> {
        self.planner.borrow().dot()
    }
}

/// Tasks that were planned once, and can be submitted any number of times. It keeps their data and memory.
pub struct Recording<'c, 'env> {
    context: &'c Context<'env>,
    recorded: Recorded,
}

impl Recording<'_, '_> {
    /// Does what submitting the tasks again would, on the data's present values. It does not wait. If one of a graph's
    /// tasks is stopped by a failure, all are.
    pub fn replay(&self) -> Result<()> {
        self.context.planner.borrow_mut().replay(&self.recorded)
    }
}

impl Drop for Recording<'_, '_> {
    fn drop(&mut self) {
        self.context.planner.borrow_mut().discard(&mut self.recorded);
    }
}

impl std::fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Context").finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Recording<'_, '_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recording").finish_non_exhaustive()
    }
}
