//! Starts each step once those before it are *over*: a host step when it has run, and a GPU step when it is in a stream.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::executor::{Environment, Executor, WINDOW};
use super::job::Job;
use super::{Block, Hold, Kind, Step, Touch};
use crate::gpu::{StreamPool, retired};
use crate::region::Region;
use crate::{Error, Result, lock};

pub(crate) struct Scheduler {
    executor: Arc<Executor>,
    steps: u64,
    /// For each GPU, a token that its collectives take in turn.
    collective_turns: HashMap<usize, Arc<Block>>,
    /// Whether the submitting thread will wait for the steps that it submits.
    pub(crate) is_fetching: bool,
}

impl Scheduler {
    pub(crate) fn new(threads: Option<usize>, traces: bool) -> Result<Self> {
        Ok(Self::within(Arc::new(Environment::new(threads, traces)?)))
    }

    /// Only the calling thread may submit to it.
    pub(super) fn within(environment: Arc<Environment>) -> Self {
        Self {
            executor: Arc::new(Executor::new(environment)),
            steps: 0,
            collective_turns: HashMap::new(),
            is_fetching: false,
        }
    }

    pub(crate) fn environment(&self) -> &Arc<Environment> {
        &self.executor.environment
    }

    pub(crate) fn submit(&mut self, mut step: Step) {
        if let Some(gpu) = step.gpu.filter(|_| !step.comms.is_empty()) {
            let turn = Hold::all(
                self.collective_turns.entry(gpu.ordinal).or_insert_with(Block::token),
                Touch::Order,
            );
            if retired::are_many() {
                self.pause_collectives(gpu.ordinal, turn.clone());
            }
            step.uses.push(turn);
        }
        if self.executor.open.fetch_add(1, Relaxed) >= WINDOW {
            self.wait_for_open(WINDOW / 2);
        }
        self.steps += 1;
        let Some(job) = Job::after_earlier_ones(step, self.steps) else { return };
        match job.step.gpu {
            Some(gpu) => self.executor.issue(gpu, job),
            None if self.is_fetching => self.executor.run_soon(job),
            None => self.executor.dispatch(Box::new(job)),
        }
    }

    /// Holds a GPU's next collective back until its earlier ones have ended, so that retired graphs can be destroyed. Their
    /// stream has that order anyway, so this cannot deadlock.
    #[cold]
    fn pause_collectives(&mut self, gpu: usize, turn: Hold) {
        let executor = self.executor.clone();
        self.submit(Step::new(Kind::Control, "destroy dropped recordings", None, [turn], move |_| {
            lock(&executor.collectives).remove(&gpu);
            retired::pause_while_many();
            Ok(())
        }));
    }

    /// Makes a failure of this communicator stop the host's steps that follow GPU steps, and show in [`Self::wait`].
    pub(crate) fn watch(&self, comm: &tutti::Communicator) {
        let mut comms = lock(&self.environment().comms);
        let identity = std::ptr::from_ref(comm).addr();
        if comms.iter().all(|(other, _)| *other != identity) {
            comms.push((identity, comm.health()));
        }
    }

    fn wait_for_open(&self, most: usize) {
        while self.executor.open.load(Acquire) > most {
            std::thread::park();
        }
    }

    /// Waits for every step, and returns the earliest failure so far.
    pub(crate) fn wait(&self) -> Result<()> {
        self.wait_for_open(0);
        let finished = lock(&self.executor.streams).finish();
        lock(&self.executor.collectives).clear();
        self.executor.note(u64::MAX, finished.and_then(|()| self.executor.check_comms()));
        self.failure()
    }

    /// Notes a failure that is no step's.
    pub(crate) fn fail(&self, error: Error) {
        self.executor.note(self.steps, Err(error));
    }

    /// The names of the caller's data that failures have left with no value.
    pub(crate) fn spoiled_data(&self) -> Vec<String> {
        let blocks = lock(&self.executor.spoiled);
        blocks
            .iter()
            .filter(|block| block.is_spoiled(&Region::ALL))
            .filter_map(|block| block.name.as_deref().map(str::to_owned))
            .collect()
    }

    pub(crate) fn failure(&self) -> Result<()> {
        lock(&self.executor.failure).as_ref().map_or(Ok(()), |(_, error)| Err(error.clone()))
    }
}

impl Drop for Scheduler {
    /// Steps borrow memory, so this waits even while a panic unwinds.
    fn drop(&mut self) {
        let _ = self.wait();
        self.executor.gpu_thread.dismiss();
        self.executor.collective_thread.dismiss();
        *lock(&self.executor.streams) = StreamPool::default();
    }
}
