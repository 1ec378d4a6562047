//! The threads that make a rank's non-blocking collectives on the host, and watch its streams for futures.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::thread::JoinHandle;

use tutti_base::Result;
use tutti_base::error::Doing;
use tutti_base::op::HostRequest;
use tutti_base::sync::lock;

use super::HostRank;

type Task = Box<dyn FnOnce() + Send>;

/// How a worker's task has gone, once it has, and whom to wake then.
pub(crate) struct Outcome {
    state: Mutex<(Option<Result<()>>, Option<Waker>)>,
    /// Whether the task uses its caller's memory.
    pub(crate) holds_buffers: bool,
}

impl Outcome {
    pub(crate) fn get(&self, waker: Option<&Waker>) -> Option<Result<()>> {
        let (outcome, waiter) = &mut *lock(&self.state);
        *waiter = waker.cloned().or(waiter.take());
        outcome.clone()
    }

    fn set(&self, outcome: Result<()>) {
        let (_, waiter) = std::mem::replace(&mut *lock(&self.state), (Some(outcome), None));
        waiter.into_iter().for_each(Waker::wake);
    }
}

/// A thread that runs tasks in order. It starts with the first.
#[derive(Default)]
pub(crate) struct Worker(Mutex<Option<(Sender<Task>, JoinHandle<()>)>>);

impl Worker {
    /// Runs a task that borrows nothing.
    pub(crate) fn run(&self, task: impl FnOnce() -> Result<()> + Send + 'static) -> Arc<Outcome> {
        self.run_with(false, task)
    }

    fn run_with(
        &self,
        holds_buffers: bool,
        task: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Arc<Outcome> {
        let outcome = Arc::new(Outcome { state: Mutex::default(), holds_buffers });
        let told = outcome.clone();
        if let Err(error) = self.send(Box::new(move || told.set(task()))) {
            outcome.set(Err(error));
        }
        outcome
    }

    fn send(&self, task: Task) -> Result<()> {
        let mut worker = lock(&self.0);
        let (tasks, _) = match &mut *worker {
            Some(worker) => worker,
            none => {
                let (tasks, queue) = mpsc::channel::<Task>();
                let thread = std::thread::Builder::new().name("tutti-worker".to_owned());
                none.insert((
                    tasks,
                    thread.spawn(|| queue.into_iter().for_each(|task| task())).doing("start a thread")?,
                ))
            }
        };
        tasks.send(task).map_err(|_| tutti_base::Error::usage("the thread for non-blocking calls has ended"))
    }

    fn finish(&self) {
        let worker = lock(&self.0).take();
        // A future's waker may drop the communicator.
        if let Some((tasks, thread)) =
            worker.filter(|(_, thread)| thread.thread().id() != std::thread::current().id())
        {
            drop(tasks);
            let _ = thread.join();
        }
    }
}

/// A rank's threads for such calls.
#[derive(Default)]
pub(crate) struct Background {
    collectives: Worker,
    /// The collectives that have been started and have not ended.
    backlog: Arc<AtomicUsize>,
    pub(crate) streams: Arc<Worker>,
}

/// Counts a collective in the backlog.
struct Counted(Arc<AtomicUsize>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Release);
    }
}

impl Background {
    /// Waits for the collectives that have been started, which a later one must follow.
    #[inline]
    pub(crate) fn catch_up(&self) {
        if self.backlog.load(Acquire) != 0 {
            let (ends, end) = mpsc::channel::<()>();
            let _ = self.collectives.send(Box::new(move || drop(ends))).map(|()| end.recv());
        }
    }

    /// Makes a collective after those that have been started.
    pub(crate) fn start(&self, host: Arc<Mutex<HostRank>>, request: HostRequest) -> Arc<Outcome> {
        self.backlog.fetch_add(1, Release);
        let counted = Counted(self.backlog.clone());
        self.collectives.run_with(true, move || {
            let _counted = counted;
            lock(&host).call(&request).map(drop)
        })
    }

    pub(crate) fn finish(&self) {
        self.collectives.finish();
    }
}
