//! Calls that are under way: testing them, waiting for them, and awaiting them.

use std::cell::Cell;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;

use tutti_base::op::{HostPtr, HostRequest};
use tutti_base::sync::lock;
use tutti_base::wait::{Backoff, interrupt};
use tutti_base::{Error, Result};
use tutti_control::p2p::{P2p, TransferId};
use tutti_gpu::StreamMark;

use super::Status;
use crate::communicator::{Outcome, Worker};
use crate::{Communicator, Health};

enum State {
    /// A send or a receive, or a send and then a receive. Those that are over have been taken off the front.
    Transfers {
        p2p: Arc<P2p<HostPtr>>,
        ids: Vec<TransferId>,
        element_bytes: Option<usize>,
        earlier: Result<()>,
    },
    /// A collective, or a stream's mark, that another thread sees to.
    Elsewhere(Arc<Outcome>),
    Stream(StreamMark, Arc<Worker>),
    Over(Result<Status>),
    Cancelled,
}

/// What a request shares with its scope. Only one thread at a time uses it. Its drop [abandons](Self::abandon) the call.
pub(super) struct Started {
    state: Mutex<State>,
    health: Health,
    /// Whether its user has been told how it went.
    is_told: Mutex<bool>,
}

/// How far a look at a call goes.
#[derive(Clone, Copy)]
enum Look<'a> {
    Test,
    Poll(&'a Waker),
    Wait,
}

impl Started {
    /// The call's outcome, if it is over.
    fn look(&self, look: Look<'_>) -> Option<Result<Status>> {
        // A forked child has copies of the buffers, and no thread that uses them.
        if self.health.is_inherited() {
            return self.health.check().err().map(Err);
        }
        let own = || Status::of_rank(self.health.rank());
        let state = &mut *lock(&self.state);
        let outcome = match (&mut *state, look) {
            (State::Over(outcome), _) => return Some(outcome.clone()),
            (State::Cancelled, _) => return Some(Err(Error::usage("the receive was cancelled"))),
            (State::Transfers { p2p, ids, element_bytes, earlier }, _) => loop {
                match look {
                    Look::Test if !p2p.test(ids[0]) => return None,
                    Look::Poll(waker) if !p2p.poll(ids[0], waker) => return None,
                    _ => {}
                }
                let finished = earlier.clone().and(p2p.finish(ids.remove(0)));
                if ids.is_empty() {
                    break finished.map(|finished| Status::of(finished.envelope, *element_bytes));
                }
                *earlier = finished.map(drop);
            },
            (State::Elsewhere(outcome), Look::Test) => outcome.get(None)?.map(|()| own()),
            (State::Elsewhere(outcome), Look::Poll(waker)) => outcome.get(Some(waker))?.map(|()| own()),
            (State::Elsewhere(outcome), Look::Wait) => {
                block_on([&self.health], |waker| outcome.get(waker)).map(|()| own())
            }
            (State::Stream(mark, _), Look::Wait) => mark.wait().map(|()| own()),
            (State::Stream(mark, _), Look::Test) => mark.test()?.map(|()| own()),
            (State::Stream(mark, worker), Look::Poll(waker)) => {
                let mark = mark.clone();
                let outcome = worker.run(move || mark.wait());
                let is_over = outcome.get(Some(waker));
                *state = State::Elsewhere(outcome);
                is_over?.map(|()| own())
            }
        };
        *state = State::Over(outcome.clone());
        Some(outcome)
    }

    fn wait(&self) -> Result<Status> {
        wait_for_transfers([self]);
        self.look(Look::Wait).unwrap_or_else(|| Err(Error::usage("the call is not over")))
    }

    fn cancel(&self) -> bool {
        if self.health.is_inherited() {
            return false;
        }
        let state = &mut *lock(&self.state);
        if matches!(state, State::Transfers { p2p, ids, earlier: Ok(()), .. } if ids.len() == 1 && p2p.cancel(ids[0]))
        {
            *state = State::Cancelled;
        }
        matches!(state, State::Cancelled)
    }

    /// Ends the loan of a host call's buffers without needing a peer's send: a receive that has not been matched is cancelled, and
    /// any other call is waited for.
    pub(super) fn abandon(&self) {
        if self.health.is_inherited() {
            return;
        }
        let state = &mut *lock(&self.state);
        self.health.while_dropping(|| match std::mem::replace(state, State::Cancelled) {
            State::Transfers { p2p, mut ids, .. } => {
                ids.retain(|id| !p2p.cancel(*id));
                ids.into_iter().for_each(|id| _ = p2p.finish(id));
            }
            State::Elsewhere(outcome) if outcome.holds_buffers => {
                _ = block_on([&self.health], |waker| outcome.get(waker))
            }
            _ => {}
        });
    }

    /// Waits for a call that its user has neither waited for nor cancelled, and returns its error.
    pub(super) fn wait_if_untold(&self) -> Result<()> {
        if *lock(&self.is_told) { Ok(()) } else { self.wait().map(drop) }
    }

    pub(super) fn is_told(&self) -> bool {
        *lock(&self.is_told)
    }

    /// Its one transfer, if that is all that is left of it.
    fn transfer(&self) -> Option<(Arc<P2p<HostPtr>>, TransferId)> {
        match &*lock(&self.state) {
            State::Transfers { p2p, ids, .. } if ids.len() == 1 => Some((p2p.clone(), ids[0])),
            _ => None,
        }
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        self.abandon();
    }
}

/// Waits for the transfers of some calls. Those of one rank are waited for as one, so that a late peer does not hide a lost one.
pub(super) fn wait_for_transfers<'a>(calls: impl IntoIterator<Item = &'a Started>) {
    let mut all = Vec::<(Arc<P2p<HostPtr>>, Vec<TransferId>)>::new();
    for started in calls.into_iter().filter(|started| !started.health.is_inherited()) {
        match (&*lock(&started.state), all.last_mut()) {
            (State::Transfers { p2p, ids, .. }, Some((last, its))) if Arc::ptr_eq(p2p, last) => {
                its.extend(ids)
            }
            (State::Transfers { p2p, ids, .. }, _) => all.push((p2p.clone(), ids.clone())),
            _ => {}
        }
    }
    all.iter().for_each(|(p2p, ids)| p2p.wait_all(ids));
}

/// Calls `poll` until it gives something: at first over and over, and then with a waker that ends this thread's sleep.
fn block_on<'a, T>(
    healths: impl IntoIterator<Item = &'a Health> + Clone,
    mut poll: impl FnMut(Option<&Waker>) -> Option<T>,
) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut backoff, mut waker) = (Backoff::default(), None);
    loop {
        if let Some(value) = poll(waker.as_ref()) {
            return value;
        }
        if waker.is_none() {
            waker = (!backoff.keeps_polling()).then(|| Waker::from(Arc::new(Unpark(std::thread::current()))));
        } else if interrupt::is_wanted() {
            healths.clone().into_iter().for_each(Health::abort);
        } else {
            std::thread::park_timeout(interrupt::PERIOD);
        }
    }
}

/// A call that is under way, as an `MPI_Request` is. It comes from [`Scope::start`](crate::Scope::start) or
/// [`Communicator::start_on`], and a [`Pending`](crate::Pending) holds one.
///
/// It can be tested, waited for, and awaited under any executor. The timeout of a send or a receive runs only while somebody waits for it.
pub struct Request<'a> {
    pub(super) started: Arc<Started>,
    /// It borrows what its call does, and only one thread at a time may use it.
    lifetime: PhantomData<(&'a (), Cell<()>)>,
}

impl std::panic::RefUnwindSafe for Request<'_> {}

impl Request<'_> {
    /// Whether [`Self::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        self.started.look(Look::Test).is_some()
    }

    /// Waits for the call.
    pub fn wait(self) -> Result<Status> {
        self.outcome()
    }

    /// Takes back a receive that no message has matched, and returns whether it has. Its buffer is then as it was, and waiting
    /// for it is an error. Any other call goes on.
    pub fn cancel(&self) -> bool {
        let is_cancelled = self.started.cancel();
        *lock(&self.started.is_told) |= is_cancelled;
        is_cancelled
    }

    /// [`Self::wait`], which leaves the request. It then gives the same again.
    #[doc(hidden)]
    pub fn outcome(&self) -> Result<Status> {
        *lock(&self.started.is_told) = true;
        self.started.wait()
    }

    fn new(comm: &Communicator, state: Result<State>) -> Self {
        let state = Mutex::new(state.unwrap_or_else(|error| State::Over(Err(error))));
        Self {
            started: Arc::new(Started { state, health: comm.health(), is_told: Mutex::new(false) }),
            lifetime: PhantomData,
        }
    }

    /// Starts a collective, or the transfers of one call.
    pub(super) fn on_host(comm: &Communicator, call: Result<HostCall>) -> Self {
        let begin = |HostCall { mut requests, element_bytes }| {
            comm.check()?;
            if let Some(request) = requests.pop_if(|request| !request.call.collective.is_transfer()) {
                tutti_cpu::check_operator(&request, comm.rank())?;
                let _turn = comm.take_turn(false)?;
                return Ok(State::Elsewhere(comm.background().start(comm.shared_host().clone(), request)));
            }
            if requests.is_empty() {
                return Ok(State::Over(Ok(Status::of_rank(comm.rank()))));
            }
            let (p2p, mut ids, mut earlier) = (Arc::clone(comm.p2p()), Vec::new(), Ok(()));
            p2p.start_progress_thread()?;
            for request in requests {
                earlier = earlier.and_then(|()| p2p.post(request)).map(|id| ids.push(id));
            }
            p2p.keep_going();
            match earlier {
                Err(error) if ids.is_empty() => Err(error),
                earlier => Ok(State::Transfers { p2p, ids, element_bytes, earlier }),
            }
        };
        Self::new(comm, call.and_then(begin))
    }

    pub(super) fn on_stream(comm: &Communicator, mark: Result<StreamMark>) -> Self {
        Self::new(comm, mark.map(|mark| State::Stream(mark, comm.background().streams.clone())))
    }
}

/// The checked parts of a host call that has yet to start.
#[derive(Default)]
pub(super) struct HostCall {
    pub(super) requests: Vec<HostRequest>,
    pub(super) element_bytes: Option<usize>,
}

impl Future for Request<'_> {
    type Output = Result<Status>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.started.look(Look::Poll(context.waker())).map_or(Poll::Pending, |_| Poll::Ready(self.outcome()))
    }
}

impl<'a> AsRef<Request<'a>> for Request<'a> {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl std::fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

/// Waits until one of these [`Request`]s or [`Pending`](crate::Pending)s is over, and returns its index, or `None` if there are none.
/// Its own `wait` then returns at once, and says how it went.
///
/// ```
/// tutti::spawn(3, |comm| {
///     if comm.rank() > 0 {
///         return comm.send(&[comm.rank()], 0);
///     }
///     let mut receives = Vec::from_iter((1..3).map(|from| comm.start([0usize], move |on, data| on.receive(data, from))));
///     let mut sum = 0;
///     while let Some(index) = tutti::wait_any(&receives) {
///         sum += receives.swap_remove(index).wait()?[0];
///     }
///     assert_eq!(sum, 3);
///     Ok(())
/// })?;
/// # Ok::<(), tutti::Error>(())
/// ```
pub fn wait_any<'a>(requests: &[impl AsRef<Request<'a>>]) -> Option<usize> {
    let all = || requests.iter().map(|request| &*request.as_ref().started);
    all().next()?;
    if let Some(index) = all().position(|started| started.health.is_inherited()) {
        return Some(index);
    }
    // One rank's transfers are waited for as one, so a peer that has left fails none while another could still end the wait.
    if let Some(transfers) = all().map(Started::transfer).collect::<Option<Vec<_>>>()
        && transfers.iter().all(|(p2p, _)| Arc::ptr_eq(p2p, &transfers[0].0))
    {
        return Some(transfers[0].0.wait_any(&Vec::from_iter(transfers.iter().map(|(_, id)| *id))));
    }
    let look = |started: &Started, waker: Option<&Waker>| match waker {
        None if started.transfer().is_some() => started.look(Look::Poll(Waker::noop())),
        _ => started.look(waker.map_or(Look::Test, Look::Poll)),
    };
    Some(block_on(all().map(|started| &started.health), |waker| {
        all().position(|started| look(started, waker).is_some())
    }))
}

/// Waits until all of these are over, and returns the first error. Each one's own `wait` then returns at once.
pub fn wait_all<'a>(requests: &[impl AsRef<Request<'a>>]) -> Result<()> {
    wait_for_transfers(requests.iter().map(|request| &*request.as_ref().started));
    requests.iter().map(|request| request.as_ref().outcome().map(drop)).fold(Ok(()), Result::and)
}
