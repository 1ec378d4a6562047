//! Each thread's open group. Outside one, a call is a group of its own.

use std::cell::RefCell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::calls::Queued;
use crate::exports;
use crate::handle::Comm;
use tutti_base::sync::lock;
use tutti_ffi::{Failure, Outcome, catch};

/// Work that waits for peers on the host. One thread may ask it of several ranks, so each rank's gets a thread.
pub(crate) struct AsyncJob {
    comm: Arc<Comm>,
    work: Box<dyn FnOnce(&Comm) -> Outcome + Send>,
}

impl AsyncJob {
    pub(crate) fn new(comm: Arc<Comm>, work: impl FnOnce(&Comm) -> Outcome + Send + 'static) -> Self {
        Self { comm, work: Box::new(work) }
    }
}

pub(crate) enum Task {
    Call(Queued),
    AsyncJob(AsyncJob),
}

#[derive(Default)]
struct Open {
    depth: usize,
    calls: Vec<Queued>,
    async_jobs: Vec<AsyncJob>,
    /// The first that a call in it has had. Then nothing of it is done.
    failure: Option<Failure>,
}

// It has no destructor, so that it still works in a program's exit handlers.
thread_local!(static OPEN: RefCell<ManuallyDrop<Open>> = RefCell::default());

#[inline]
pub(crate) fn is_in_group() -> bool {
    OPEN.with_borrow(|open| open.depth > 0)
}

/// Does a task now, or keeps it for the end of the group.
#[inline]
pub(crate) fn submit(task: impl FnOnce() -> Outcome<Option<Task>>) -> Outcome {
    if !is_in_group() {
        return match task()? {
            None => Ok(()),
            Some(Task::Call(call)) => Queued::launch(&[call]),
            Some(Task::AsyncJob(async_job)) => run_async_jobs(vec![async_job]),
        };
    }
    let task = task();
    OPEN.with_borrow_mut(|open| {
        match task {
            Ok(None) => Ok(()),
            Ok(Some(Task::Call(call))) => call.check().map(|()| open.calls.push(call)),
            Ok(Some(Task::AsyncJob(async_job))) => {
                open.async_jobs.push(async_job);
                Ok(())
            }
            Err(failure) => Err(failure),
        }
        .inspect_err(|failure| _ = open.failure.get_or_insert_with(|| failure.clone()))
    })
}

/// Waits for the async jobs of communicators that block, and leaves the others running.
pub(crate) fn run_async_jobs(mut async_jobs: Vec<AsyncJob>) -> Outcome {
    async_jobs.sort_by_key(|async_job| Arc::as_ptr(&async_job.comm));
    let (mut threads, mut outcome) = (Vec::new(), Ok(()));
    while let Some(comm) = async_jobs.last().map(|async_job| async_job.comm.clone()) {
        let own = async_jobs
            .split_off(async_jobs.partition_point(|async_job| !Arc::ptr_eq(&async_job.comm, &comm)));
        comm.async_jobs.fetch_add(1, SeqCst);
        lock(&comm.failure).take();
        let worker = comm.clone();
        let run = move || {
            finish(
                &worker,
                catch(|| {
                    own.into_iter().try_for_each(|async_job| {
                        worker.check_is_wanted().and_then(|()| (async_job.work)(&worker))
                    })
                }),
            )
        };
        match std::thread::Builder::new().name("tutti-nccl".to_owned()).spawn(run) {
            Ok(thread) => threads.push(comm.blocks.then_some(thread)),
            Err(why) => {
                outcome = finish(
                    &comm,
                    Err(Failure::new(
                        tutti::ErrorKind::System,
                        format_args!("could not start a thread: {why}"),
                    )),
                )
            }
        }
    }
    let is_over = threads.iter().all(Option::is_some);
    let outcome = threads
        .into_iter()
        .flatten()
        .fold(outcome, |outcome, thread| outcome.and(thread.join().unwrap_or(Ok(()))));
    outcome.and(if is_over { Ok(()) } else { Err(Failure::InProgress) })
}

/// The failure is there before a poll finds the async job over.
fn finish(comm: &Comm, outcome: Outcome) -> Outcome {
    if let Err(failure) = &outcome
        && (!comm.blocks || !comm.is_ready.load(SeqCst))
    {
        *lock(&comm.failure) = Some(failure.clone());
    }
    comm.async_jobs.fetch_sub(1, SeqCst);
    outcome
}

/// Closes the innermost group, and returns all of it if that was the outermost.
fn close() -> Outcome<Option<Open>> {
    OPEN.with_borrow_mut(|open| {
        open.depth =
            open.depth.checked_sub(1).ok_or_else(|| Failure::usage("this thread has no open group"))?;
        Ok((open.depth == 0).then(|| std::mem::take(&mut **open)))
    })
}

fn give_up(async_jobs: &[AsyncJob], failure: Failure) -> Outcome {
    async_jobs
        .iter()
        .filter(|async_job| !async_job.comm.is_ready.load(SeqCst))
        .for_each(|async_job| *lock(&async_job.comm.failure) = Some(failure.clone()));
    Err(failure)
}

exports! {
    fn ncclGroupStart() {
        OPEN.with_borrow_mut(|open| open.depth += 1);
        Ok(())
    }

    fn ncclGroupEnd() {
        let Some(Open { calls, async_jobs, failure, .. }) = close()? else { return Ok(()) };
        match failure.map_or_else(|| Queued::launch(&calls), Err) {
            Ok(()) => run_async_jobs(async_jobs),
            Err(failure) => give_up(&async_jobs, failure),
        }
    }

    /// As in NCCL, the group ends and launches nothing.
    fn ncclGroupSimulateEnd(_: *mut c_void) {
        let async_jobs = close()?.map(|open| open.async_jobs).unwrap_or_default();
        give_up(&async_jobs, Failure::usage("estimates of a group's time are not offered"))
    }
}
