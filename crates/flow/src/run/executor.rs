//! Runs the steps that are ready, each on the right thread.
//!
//! | Step | Thread |
//! |---|---|
//! | on a GPU | the submitting one if the step is ready at once, else the GPU thread |
//! | on the host | the pool, after the GPU thread has seen the GPUs pass the steps that it follows |
//! | a collective on the host | the collective thread, likewise |
//! | a loop on the host | one of its own, likewise, since it may wait for another rank's |
//! | one that a fetch makes | the submitting one if the step is ready soon, since it waits anyway |
//!
//! So the pool's threads, which other ranks' contexts may share, never wait for a peer or take the lock of the streams.

use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::AcqRel;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::Thread;
use std::time::{Duration, Instant};

use rayon::ThreadPool;
use tutti::Health;
use tutti_base::wait::Backoff;

use super::job::Job;
use super::threads::{self, Helper};
use super::trace::Trace;
use super::{Block, Kind, Step, Touch};
use crate::gpu::retired::CollectivesUnderWay;
use crate::gpu::{Gpu, RawStream, StreamPool};
use crate::{Error, Result, lock};

/// Submitting waits when so many steps are not over, until half are. That bounds their memory.
pub(super) const WINDOW: usize = 2048;
/// How long a thread polls the GPU without a pause.
const EAGERNESS: Duration = Duration::from_micros(200);

/// What a context's scheduler shares with those of its loops.
pub(crate) struct Environment {
    pool: Arc<ThreadPool>,
    /// Those with collectives on a GPU, whose failures show only there.
    pub(super) comms: Mutex<Vec<(usize, Health)>>,
    pub(crate) trace: Option<Trace>,
}

pub(super) struct Executor {
    pub(super) environment: Arc<Environment>,
    pub(super) gpu_thread: Helper<Box<Job>>,
    pub(super) collective_thread: Helper<Box<Job>>,
    pub(super) streams: Mutex<StreamPool>,
    /// For each GPU on which a collective has been launched, and may not have ended.
    pub(super) collectives: Mutex<HashMap<usize, CollectivesUnderWay>>,
    /// The steps that are not over. A step leaves it after all its writes, and after dropping what it borrowed.
    pub(super) open: AtomicUsize,
    submitter: Thread,
    /// The failure of the earliest step that had one.
    pub(super) failure: Mutex<Option<(u64, Error)>>,
    /// The caller's memory that a step has failed to write.
    pub(super) spoiled: Mutex<Vec<Arc<Block>>>,
}

impl Environment {
    pub(super) fn new(threads: Option<usize>, traces: bool) -> Result<Self> {
        Ok(Self { pool: threads::pool(threads)?, comms: Mutex::default(), trace: traces.then(Trace::new) })
    }
}

impl Executor {
    /// Only the calling thread may submit to it.
    pub(super) fn new(environment: Arc<Environment>) -> Self {
        Self {
            environment,
            gpu_thread: Helper::new(),
            collective_thread: Helper::new(),
            streams: Mutex::default(),
            collectives: Mutex::default(),
            open: AtomicUsize::new(0),
            submitter: std::thread::current(),
            failure: Mutex::default(),
            spoiled: Mutex::default(),
        }
    }

    pub(super) fn note(&self, number: u64, outcome: Result<()>) -> bool {
        let Err(error) = outcome else { return true };
        let mut failure = lock(&self.failure);
        if failure.as_ref().is_none_or(|(earlier, _)| number < *earlier) {
            *failure = Some((number, error));
        }
        false
    }

    #[inline]
    fn perform(&self, step: &mut Step, stream: RawStream) -> Result<()> {
        match &self.environment.trace {
            Some(trace) if step.kind != Kind::Order => trace.run(step, stream),
            _ => step.run(stream),
        }
    }

    #[cold]
    fn note_spoiled(&self, step: &Step) {
        let mut spoiled = lock(&self.spoiled);
        for hold in step.uses.iter().filter(|hold| hold.touch != Touch::Read && hold.block.name.is_some()) {
            if !spoiled.iter().any(|block| Arc::ptr_eq(block, &hold.block)) {
                spoiled.push(hold.block.clone());
            }
        }
    }

    pub(super) fn check_comms(&self) -> Result<()> {
        let checked = lock(&self.environment.comms).iter().try_for_each(|(_, comm)| comm.check());
        checked.map_err(|error| Error::from(error).about("a collective on a GPU failed"))
    }

    /// Sends a ready job to its thread.
    pub(super) fn dispatch(self: &Arc<Self>, job: Box<Job>) {
        let executor = self.clone();
        if job.is_for_pool() {
            self.environment.pool.spawn(move || executor.run_chain(job));
        } else if job.node.is_on_gpu || !job.after.is_empty() {
            self.gpu_thread.send(job, move |jobs| executor.serve_gpus(&jobs));
        } else {
            let own = Helper::new();
            let thread = if job.step.kind == Kind::Control { &own } else { &self.collective_thread };
            thread.send(job, move |jobs| jobs.into_iter().for_each(|job| executor.run(*job, Some)));
        }
    }

    /// Runs a job on the pool, and then a follower of each, whose data is still in this core's cache.
    fn run_chain(self: &Arc<Self>, first: Box<Job>) {
        let mut next = Some(first);
        while let Some(job) = next.take() {
            self.run(*job, |ready| if ready.is_for_pool() { next.replace(ready) } else { Some(ready) });
        }
    }

    fn run(self: &Arc<Self>, mut job: Job, keep: impl FnMut(Box<Job>) -> Option<Box<Job>>) {
        let has_succeeded =
            !job.step.lacks_input() && self.note(job.number, self.perform(&mut job.step, null_mut()));
        self.end(job, has_succeeded, keep);
    }

    /// A step that is stopped still takes its place in a stream, since later ones count on what it follows.
    pub(super) fn issue(self: &Arc<Self>, gpu: &'static Gpu, mut job: Job) {
        let after = job.after.drain(..).filter_map(|earlier| earlier.mark.get().cloned()).collect();
        if !job.step.comms.is_empty() {
            lock(&self.collectives).entry(gpu.ordinal).or_insert_with(CollectivesUnderWay::new);
        }
        let mut has_succeeded = false;
        let issued = lock(&self.streams).issue(gpu, job.step.role(), after, |stream| {
            has_succeeded =
                !job.step.lacks_input() && self.note(job.number, self.perform(&mut job.step, stream));
        });
        self.note(
            job.number,
            issued.map(|mark| _ = job.node.mark.set(mark)).map_err(|error| error.in_task(&job.step.name)),
        );
        self.end(job, has_succeeded, Some);
    }

    /// `keep` is offered each follower that becomes ready, and returns any that is to be dispatched.
    fn end(
        self: &Arc<Self>,
        job: Job,
        has_succeeded: bool,
        mut keep: impl FnMut(Box<Job>) -> Option<Box<Job>>,
    ) {
        if !has_succeeded {
            self.note_spoiled(&job.step);
        }
        self.note(job.number, job.step.conclude(has_succeeded));
        job.node.end().filter_map(&mut keep).for_each(|ready| self.dispatch(ready));
        if [1, WINDOW / 2 + 1].contains(&self.open.fetch_sub(1, AcqRel)) {
            self.submitter.unpark();
        }
    }

    fn serve_gpus(self: &Arc<Self>, jobs: &Receiver<Box<Job>>) {
        let mut waiting = Vec::new();
        let mut backoff = Backoff::polling_for(EAGERNESS).pausing_at_most(Duration::from_millis(1));
        loop {
            let pause = match backoff.waited() {
                _ if waiting.is_empty() => Duration::MAX,
                quiet if quiet < EAGERNESS => Duration::ZERO,
                _ => backoff.next_pause(),
            };
            match jobs.recv_timeout(pause) {
                Ok(first) => {
                    for job in [first].into_iter().chain(jobs.try_iter()) {
                        match job.step.gpu {
                            Some(gpu) => self.issue(gpu, *job),
                            None => waiting.push(*job),
                        }
                    }
                    backoff.reset();
                }
                Err(RecvTimeoutError::Disconnected) if waiting.is_empty() => return,
                Err(_) => _ = backoff.keeps_polling(),
            }
            let before = waiting.len();
            waiting = self.pass_on(waiting, |job| self.dispatch(Box::new(job)));
            if waiting.len() < before {
                backoff.reset();
            }
        }
    }

    /// Runs a host's job on this thread if its GPU steps end soon, which spares waking three others.
    pub(super) fn run_soon(self: &Arc<Self>, job: Job) {
        if job.after.is_empty() {
            return self.run(job, Some);
        }
        let (mut waiting, start) = (vec![job], Instant::now());
        while !waiting.is_empty() && start.elapsed() < EAGERNESS {
            waiting = self.pass_on(waiting, |job| self.run(job, Some));
        }
        waiting.into_iter().for_each(|job| self.dispatch(Box::new(job)));
    }

    /// Starts the host's jobs whose GPU steps are done, and returns the rest.
    fn pass_on(self: &Arc<Self>, waiting: Vec<Job>, start: impl Fn(Job)) -> Vec<Job> {
        let mut busy = Vec::new();
        let try_one = |mut job: Job| {
            let mut streams = lock(&self.streams);
            let marks = job.after.iter().filter_map(|earlier| earlier.mark.get());
            let obstacle =
                marks.map(|mark| streams.has_passed(mark, &mut busy)).find(|has| !matches!(has, Ok(true)));
            drop(streams);
            let outcome = match obstacle {
                Some(Ok(_)) => return Some(job),
                Some(Err(error)) => Err(error),
                None => self.check_comms(),
            };
            job.after.clear();
            if self.note(job.number, outcome) {
                start(job)
            } else {
                self.end(job, false, Some)
            }
            None
        };
        waiting.into_iter().filter_map(try_one).collect()
    }
}
