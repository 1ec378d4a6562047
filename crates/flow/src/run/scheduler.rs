//! Starts each step once those before it are *over*: a host step when it has run, and a GPU step when it is in a stream.
//!
//! | Step | Thread |
//! |---|---|
//! | on a GPU | the submitting one if the step is ready at once, else the clerk |
//! | on the host | the pool, after the clerk has seen the GPUs pass the steps that it follows |
//! | a collective on the host | the courier, likewise |
//! | a loop on the host | one of its own, likewise, since it may wait for another rank's |
//! | one that a fetch makes | the submitting one if the step is ready soon, since it waits anyway |
//!
//! So the pool's threads, which other ranks' contexts may share, never wait for a peer or take the lock of the streams.

use std::ptr::null_mut;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use rayon::ThreadPool;
use tutti::Health;
use tutti_base::wait::Backoff;

use super::threads::{self, Helper};
use super::trace::Trace;
use super::{Block, Kind, Step, Touch};
use crate::gpu::{CollectivesUnderWay, Gpu, Mark, RawStream, StreamPool};
use crate::region::Region;
use crate::{Error, Few, Result, lock};

/// Submitting waits when so many steps are not over, until half are. That bounds their memory.
const WINDOW: usize = 2048;
/// How long a thread polls the GPU without a pause.
const EAGERNESS: Duration = Duration::from_micros(200);

/// A step, as later ones know it.
pub(crate) struct Node {
    is_on_gpu: bool,
    /// The steps that it waits for, and one while it is being submitted.
    waits: AtomicUsize,
    job: Mutex<Option<Box<Job>>>,
    /// None once it is over.
    followers: Mutex<Option<Vec<Arc<Node>>>>,
    mark: OnceLock<Arc<Mark>>,
}

struct Job {
    node: Arc<Node>,
    number: u64,
    step: Step,
    /// The GPU steps that it follows.
    after: Few<Arc<Node>>,
}

pub(crate) struct Scheduler {
    shared: Arc<Shared>,
    steps: u64,
    collectives: Mutex<Option<CollectivesUnderWay>>,
    /// Whether the submitting thread will wait for the steps that it submits.
    pub(crate) is_fetching: bool,
}

/// What a context's scheduler shares with those of its loops.
pub(crate) struct Environment {
    pool: Arc<ThreadPool>,
    /// Those with collectives on a GPU, whose failures show only there.
    comms: Mutex<Vec<(usize, Health)>>,
    pub(crate) trace: Option<Trace>,
}

struct Shared {
    environment: Arc<Environment>,
    clerk: Helper<Box<Job>>,
    courier: Helper<Box<Job>>,
    streams: Mutex<StreamPool>,
    /// The steps that are not over. A step leaves it after all its writes, and after dropping what it borrowed.
    open: AtomicUsize,
    submitter: Thread,
    /// The failure of the earliest step that had one.
    failure: Mutex<Option<(u64, Error)>>,
    /// The caller's memory that a step has failed to write.
    spoiled: Mutex<Vec<Arc<Block>>>,
}

impl Scheduler {
    pub(crate) fn new(threads: Option<usize>, traces: bool) -> Result<Self> {
        let environment = Environment {
            pool: threads::pool(threads)?,
            comms: Mutex::default(),
            trace: traces.then(Trace::new),
        };
        Ok(Self::within(Arc::new(environment)))
    }

    /// Only the calling thread may submit to it.
    pub(super) fn within(environment: Arc<Environment>) -> Self {
        let shared = Shared {
            environment,
            clerk: Helper::new(),
            courier: Helper::new(),
            streams: Mutex::default(),
            open: AtomicUsize::new(0),
            submitter: std::thread::current(),
            failure: Mutex::default(),
            spoiled: Mutex::default(),
        };
        Self { shared: Arc::new(shared), steps: 0, collectives: Mutex::default(), is_fetching: false }
    }

    pub(crate) fn environment(&self) -> &Arc<Environment> {
        &self.shared.environment
    }

    pub(crate) fn submit(&mut self, step: Step) {
        if self.shared.open.fetch_add(1, Relaxed) >= WINDOW {
            self.wait_for_open(WINDOW / 2);
        }
        if step.gpu.is_some() && !step.comms.is_empty() {
            lock(&self.collectives).get_or_insert_with(CollectivesUnderWay::new);
        }
        let node = Arc::new(Node {
            is_on_gpu: step.gpu.is_some(),
            waits: AtomicUsize::new(1),
            job: Mutex::new(None),
            followers: Mutex::new(Some(Vec::new())),
            mark: OnceLock::new(),
        });
        let mut after = Few::<Arc<Node>>::new();
        for hold in &step.uses {
            lock(&hold.block.history).enter(
                hold.region(),
                &node,
                hold.touch.is_exclusive(),
                &mut after,
                forget_old,
            );
        }
        for earlier in &after {
            if let Some(followers) = &mut *lock(&earlier.followers) {
                node.waits.fetch_add(1, Relaxed);
                followers.push(node.clone());
            }
        }
        after.retain(|earlier| earlier.is_on_gpu);
        self.steps += 1;
        let job = Job { node: node.clone(), number: self.steps, step, after };
        let ready = if node.waits.load(Acquire) == 1 {
            Some(job)
        } else {
            *lock(&node.job) = Some(Box::new(job));
            node.release().map(|job| *job)
        };
        let Some(job) = ready else { return };
        match job.step.gpu {
            Some(gpu) => self.shared.issue(gpu, job),
            None if self.is_fetching => self.shared.run_soon(job),
            None => self.shared.dispatch(Box::new(job)),
        }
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
        while self.shared.open.load(Acquire) > most {
            std::thread::park();
        }
    }

    /// Waits for every step, and returns the earliest failure so far.
    pub(crate) fn wait(&self) -> Result<()> {
        self.wait_for_open(0);
        let finished = lock(&self.shared.streams).finish();
        *lock(&self.collectives) = None;
        self.shared.note(u64::MAX, finished.and_then(|()| self.shared.check_comms()));
        self.failure()
    }

    /// Notes a failure that is no step's.
    pub(crate) fn fail(&self, error: Error) {
        self.shared.note(self.steps, Err(error));
    }

    /// The names of the caller's data that failures have left with no value.
    pub(crate) fn spoiled_data(&self) -> Vec<String> {
        let blocks = lock(&self.shared.spoiled);
        blocks
            .iter()
            .filter(|block| block.is_spoiled(&Region::ALL))
            .filter_map(|block| block.name.as_deref().map(str::to_owned))
            .collect()
    }

    pub(crate) fn failure(&self) -> Result<()> {
        lock(&self.shared.failure).as_ref().map_or(Ok(()), |(_, error)| Err(error.clone()))
    }
}

impl Drop for Scheduler {
    /// Steps borrow memory, so this waits even while a panic unwinds.
    fn drop(&mut self) {
        let _ = self.wait();
        self.shared.clerk.dismiss();
        self.shared.courier.dismiss();
        *lock(&self.shared.streams) = StreamPool::default();
    }
}

/// Before a list of readers grows, drops those that a writer need not wait for: all that are over, except each stream's last.
fn forget_old(readers: &mut Vec<Arc<Node>>) {
    if readers.len() < readers.capacity().max(32) {
        return;
    }
    let mut last: Vec<(usize, u64)> = Vec::new();
    for mark in readers.iter().filter_map(|reader| reader.mark.get()) {
        match last.iter_mut().find(|(stream, _)| *stream == mark.stream) {
            Some((_, number)) => *number = mark.number.max(*number),
            None => last.push((mark.stream, mark.number)),
        }
    }
    let is_outrun = |mark: &Arc<Mark>| {
        last.iter().any(|(stream, number)| *stream == mark.stream && *number > mark.number)
    };
    readers.retain(|reader| {
        lock(&reader.followers).is_some() || reader.mark.get().is_some_and(|mark| !is_outrun(mark))
    });
    // So the next look is at least as many readers away.
    readers.reserve(readers.len());
}

impl Node {
    /// Counts one thing less to wait for, and returns the job if that was the last.
    fn release(&self) -> Option<Box<Job>> {
        (self.waits.fetch_sub(1, AcqRel) == 1).then(|| lock(&self.job).take()).flatten()
    }
}

impl Shared {
    fn note(&self, number: u64, outcome: Result<()>) -> bool {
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

    fn check_comms(&self) -> Result<()> {
        let checked = lock(&self.environment.comms).iter().try_for_each(|(_, comm)| comm.check());
        checked.map_err(|error| Error::from(error).about("a collective on a GPU failed"))
    }

    /// Sends a ready job to its thread.
    fn dispatch(self: &Arc<Self>, job: Box<Job>) {
        let shared = self.clone();
        if job.is_for_pool() {
            self.environment.pool.spawn(move || shared.run_chain(job));
        } else if job.node.is_on_gpu || !job.after.is_empty() {
            self.clerk.send(job, move |jobs| shared.serve_as_clerk(&jobs));
        } else {
            let own = Helper::new();
            let thread = if job.step.kind == Kind::Control { &own } else { &self.courier };
            thread.send(job, move |jobs| jobs.into_iter().for_each(|job| shared.run(*job, Some)));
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
    fn issue(self: &Arc<Self>, gpu: &'static Gpu, mut job: Job) {
        let after = job.after.drain(..).filter_map(|earlier| earlier.mark.get().cloned()).collect();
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
        let followers = lock(&job.node.followers).take();
        for follower in followers.into_iter().flatten() {
            if let Some(ready) = follower.release().and_then(&mut keep) {
                self.dispatch(ready);
            }
        }
        if [1, WINDOW / 2 + 1].contains(&self.open.fetch_sub(1, AcqRel)) {
            self.submitter.unpark();
        }
    }

    fn serve_as_clerk(self: &Arc<Self>, jobs: &Receiver<Box<Job>>) {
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
    fn run_soon(self: &Arc<Self>, job: Job) {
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

impl Job {
    fn is_for_pool(&self) -> bool {
        !self.node.is_on_gpu
            && self.after.is_empty()
            && self.step.comms.is_empty()
            && self.step.kind != Kind::Control
    }
}
