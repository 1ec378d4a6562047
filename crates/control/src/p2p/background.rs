//! What moves a rank's sends and receives while none of its user's threads waits.
//!
//! The monitor takes eager messages off the wire, so that their senders never depend on this rank's next call. A *progress thread*
//! serves non-blocking calls. It starts with the first, and keeps out of the way of a thread that waits.

use std::ops::Deref;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use tutti_base::Result;
use tutti_base::error::Doing;
use tutti_base::monitor::{TICK, Task};
use tutti_base::op::Ptr;
use tutti_base::os::poll::PollSet;
use tutti_base::sync::lock;
use tutti_plan::p2p::Endpoint;

use super::{Link, P2p, State, TransferId};
use crate::cluster::Net;
use crate::node::Control;

/// The progress thread naps so often before it parks. Until then, a call need not wake it.
const NAPS: u32 = 50;
const NAP: Duration = Duration::from_micros(200);
/// How long the monitor goes on looking after a frame has come.
const AFTER_A_FRAME: Duration = Duration::from_millis(1);
/// A future is woken so often. If it is not polled again by the next time, it no longer counts as waited for.
const WAKE_EVERY: Duration = Duration::from_millis(250);

/// A transfer whose future has been polled.
pub(super) struct Awaiting {
    id: TransferId,
    waker: Option<Waker>,
    since: Instant,
}

#[derive(Default)]
pub(super) struct ProgressThread {
    thread: OnceLock<Thread>,
    handle: Mutex<Option<JoinHandle<()>>>,
    is_parked: AtomicBool,
}

impl ProgressThread {
    /// Follows a change that gives it work.
    #[inline]
    pub(super) fn unpark(&self) {
        if self.is_parked.load(SeqCst) {
            self.thread.get().into_iter().for_each(Thread::unpark);
        }
    }
}

/// A [`P2p`], and the monitor's task for it. Dropping it closes that.
pub struct P2pOwner<P: Ptr> {
    p2p: Arc<P2p<P>>,
    _task: Task,
}

impl<P: Ptr> P2pOwner<P> {
    pub fn new(
        link: Box<dyn Link<P>>,
        (control, local_rank): (Arc<Control>, usize),
        net: Option<Arc<Net>>,
        on_gpu: bool,
    ) -> Result<Self> {
        let rank = control.name(local_rank);
        let size = net.as_ref().map_or(control.member_list.size(), |net| net.size());
        let endpoint = Endpoint::new(rank, size);
        let state =
            State { link, endpoint, is_closed: false, looks: 0, last_thread: 0, awaiting: Vec::new() };
        let (state, waiters, progress_thread) = (Mutex::new(state), Default::default(), Default::default());
        let p2p =
            Arc::new(P2p { state, control, net, rank, local_rank, size, on_gpu, waiters, progress_thread });
        let (watched, mut last_frame) = (p2p.clone(), None::<Instant>);
        let task = Task::start(move || {
            last_frame = watched.take_frames().then(Instant::now).or(last_frame);
            let is_busy = last_frame.is_some_and(|last| last.elapsed() < AFTER_A_FRAME);
            PollSet::new(if is_busy { Duration::ZERO } else { TICK })
        });
        task.map(|task| Self { p2p, _task: task })
    }

    /// Lets go of every buffer. Receives that have not been matched are dropped, and any other transfer is waited for first.
    pub fn close(&self) {
        let p2p = &*self.p2p;
        let open = |state: &State<P>| {
            let is_unmatched =
                |id: &TransferId| state.endpoint.matcher().receives.iter().any(|(_, other)| other == id);
            Vec::from_iter(state.endpoint.open().filter(|id| !is_unmatched(id)))
        };
        if !lock(&p2p.state).endpoint.is_idle() {
            p2p.serve_until(open, |state| state.is_closed || open(state).is_empty(), || ());
        }
        lock(&p2p.state).close();
        p2p.progress_thread.unpark();
        let handle = lock(&p2p.progress_thread.handle).take();
        // A future's waker may drop the communicator.
        handle
            .into_iter()
            .filter(|handle| handle.thread().id() != thread::current().id())
            .for_each(|handle| _ = handle.join());
    }
}

impl<P: Ptr> Deref for P2pOwner<P> {
    type Target = Arc<P2p<P>>;

    #[inline]
    fn deref(&self) -> &Arc<P2p<P>> {
        &self.p2p
    }
}

impl<P: Ptr> Drop for P2pOwner<P> {
    fn drop(&mut self) {
        self.close();
    }
}

impl<P: Ptr> State<P> {
    #[inline]
    pub(super) fn forget(&mut self, id: TransferId) {
        self.awaiting.retain(|awaiting| awaiting.id != id);
        self.endpoint.release(id);
    }

    fn is_due(&self, awaiting: &Awaiting) -> bool {
        self.is_settled(awaiting.id) || awaiting.since.elapsed() > WAKE_EVERY
    }

    /// Takes the wakers that are due.
    fn due_wakers(&mut self) -> Vec<Waker> {
        let mut wakers = Vec::new();
        for mut awaiting in std::mem::take(&mut self.awaiting) {
            let mut stays = true;
            if self.is_due(&awaiting) {
                stays = awaiting.waker.is_some() && !self.is_settled(awaiting.id);
                wakers.extend(awaiting.waker.take());
                awaiting.since = Instant::now();
            }
            self.awaiting.extend(stays.then_some(awaiting));
        }
        wakers
    }
}

impl<P: Ptr> P2p<P> {
    /// Comes before transfers are posted that must go on while their thread does something else.
    pub fn start_progress_thread(self: &Arc<Self>) -> Result<()> {
        let progress_thread = &self.progress_thread;
        if progress_thread.thread.get().is_none()
            && let handle @ None = &mut *lock(&progress_thread.handle)
        {
            let p2p = self.clone();
            let thread = thread::Builder::new().name("tutti-progress".to_owned());
            let thread = handle.insert(thread.spawn(move || p2p.serve()).doing("start a thread")?).thread();
            progress_thread.thread.get_or_init(|| thread.clone());
        }
        Ok(())
    }

    /// Follows their posting.
    pub fn keep_going(&self) {
        self.progress_thread.unpark();
    }

    /// Returns whether a transfer has finished or failed. Otherwise it now counts as waited for, and the progress thread will wake `waker`.
    pub fn poll(&self, id: TransferId, waker: &Waker) -> bool {
        let state = &mut *lock(&self.state);
        self.progress(state, false);
        if state.is_settled(id) {
            return true;
        }
        let awaiting = Awaiting { id, waker: Some(waker.clone()), since: Instant::now() };
        match state.awaiting.iter_mut().find(|awaiting| awaiting.id == id) {
            Some(earlier) => *earlier = awaiting,
            None => {
                state.awaiting.push(awaiting);
                state.link.wake_sleepers();
                self.progress_thread.unpark();
            }
        }
        false
    }

    /// The monitor's part. With no transfer open, that touches no buffer. Returns whether anything has come.
    fn take_frames(&self) -> bool {
        let Ok(mut state) = self.state.try_lock() else { return false };
        if state.is_closed || self.control.has_failed() {
            return false;
        }
        if state.endpoint.is_idle() {
            return self.move_frames(&mut state, true).unwrap_or(false);
        }
        // A rank that only tests posts no wait, which would make the watchdog look.
        self.control.look_for_deaths();
        false
    }

    fn serve(&self) {
        let is_needed = |state: &State<P>| {
            !state.awaiting.is_empty() || !state.endpoint.is_idle() && self.waiters.load(SeqCst) == 0
        };
        let awaited = |state: &State<P>| state.awaiting.iter().map(|awaiting| awaiting.id).collect();
        let is_over = |state: &State<P>| {
            state.is_closed
                || !is_needed(state)
                || state.awaiting.iter().any(|awaiting| state.is_settled(awaiting.id))
        };
        let wake = || {
            let wakers = lock(&self.state).due_wakers();
            wakers.into_iter().for_each(Waker::wake);
        };
        let mut naps = 0;
        loop {
            self.progress_thread.is_parked.store(naps >= NAPS, SeqCst);
            let state = lock(&self.state);
            let (is_closed, has_work) = (state.is_closed, is_needed(&state));
            drop(state);
            wake();
            if is_closed {
                return;
            } else if has_work {
                naps = 0;
                self.progress_thread.is_parked.store(false, SeqCst);
                self.serve_until(awaited, is_over, wake);
            } else if naps < NAPS {
                naps += 1;
                thread::park_timeout(NAP);
            } else {
                thread::park();
            }
        }
    }
}
