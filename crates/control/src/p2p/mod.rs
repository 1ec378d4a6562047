//! A rank's sends and receives, where the host matches them: the planning crate's endpoint, over an engine's [`Link`].
//!
//! Any of the rank's threads may post, test and wait, and each moves all transfers on. `wait` has how they sleep and fail, and
//! `background` what happens while no thread waits.

mod background;
mod composed_link;
mod link;
mod wait;

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard};

use tutti_base::Result;
use tutti_base::error::{CallName, TransferName};
use tutti_base::op::{Direction, Lent, Ptr, Request};
use tutti_base::sync::lock;
use tutti_base::{Error, ErrorKind};
use tutti_plan::Protocol;
use tutti_plan::p2p::{EAGER_LIMIT, Endpoint, Envelope, Selector, Stage, Unequal};

use crate::bootstrap::Window;
use crate::cluster::Net;
use crate::node::{Control, unequal_ends};
use background::{Awaiting, ProgressThread};
use wait::Wanted;

pub use background::P2pOwner;
pub use composed_link::ComposedLink;
pub use link::{Link, Sleep};
pub use tutti_plan::p2p::TransferId;

/// After so many looks, one reads the frames that nothing waits for too, since their senders may wait for room.
const READS_ALL_EVERY: u32 = 1024;

/// One rank's state for sends and receives. It has a lock of its own, since they go on beside collectives.
pub struct P2p<P> {
    state: Mutex<State<P>>,
    control: Arc<Control>,
    net: Option<Arc<Net>>,
    /// The number by which users know the rank, and its place in its node group.
    rank: usize,
    local_rank: usize,
    size: usize,
    on_gpu: bool,
    /// The user's threads that wait.
    waiters: AtomicUsize,
    progress_thread: ProgressThread,
}

struct State<P> {
    /// It is dropped first, so it lets go of the buffers.
    link: Box<dyn Link<P>>,
    endpoint: Endpoint<Lent<P>>,
    /// Whether the link has been closed. No transfer that is not done then ever will be.
    is_closed: bool,
    looks: u32,
    /// Tells the thread that posted last from others that are alive.
    last_thread: usize,
    awaiting: Vec<Awaiting>,
}

impl<P: Ptr> State<P> {
    #[inline]
    fn is_settled(&self, id: TransferId) -> bool {
        self.is_closed || self.endpoint.get(id).0.stage == Stage::Done
    }

    fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closed, true) {
            self.link.close();
            self.link.wake_sleepers();
        }
    }
}

/// What has come of a send or a receive.
#[derive(Clone, Copy)]
pub struct Finished {
    pub envelope: Envelope,
    pub protocol: Protocol,
}

impl<P: Ptr> P2p<P> {
    /// Starts a send or a receive. Its id must be passed to [`Self::finish`], which ends the loan of its buffer.
    #[inline]
    pub fn post(&self, request: Lent<P>) -> Result<TransferId> {
        self.post_in(&mut *self.enter()?, request)
    }

    /// Waits for a transfer, and forgets it.
    #[inline]
    pub fn finish(&self, id: TransferId) -> Result<Finished> {
        let mut state = lock(&self.state);
        if !state.is_settled(id) {
            drop(state);
            state = self.wait(Wanted::AnyOf(&[id]));
        }
        self.release(&mut state, id)
    }

    /// Makes a blocking send or receive.
    #[inline]
    pub fn call(&self, request: Lent<P>) -> Result<Finished> {
        let mut state = self.enter()?;
        if request.call.root == self.rank {
            self.check_can_end(&mut state, &request)?;
        }
        let id = self.post_in(&mut state, request)?;
        if state.is_settled(id) {
            return self.release(&mut state, id);
        }
        drop(state);
        self.release(&mut self.wait(Wanted::AnyOf(&[id])), id)
    }

    /// Refuses a blocking transfer of this rank to itself that could end only by a later call.
    pub fn check_self_transfer(&self, request: &Request) -> Result<()> {
        self.check_can_end(&mut *self.enter()?, request)
    }

    /// Waits until one of these has finished or failed, and returns its place.
    pub fn wait_any(&self, ids: &[TransferId]) -> usize {
        let state = self.wait(Wanted::AnyOf(ids));
        ids.iter().position(|id| state.is_settled(*id)).unwrap_or(0)
    }

    /// Waits until all of these have.
    pub fn wait_all(&self, ids: &[TransferId]) {
        for (at, id) in ids.iter().enumerate() {
            if !lock(&self.state).is_settled(*id) {
                drop(self.wait_before(Wanted::AnyOf(&[*id]), &ids[at + 1..]));
            }
        }
    }

    /// Whether a transfer has finished or failed. It fails if its peer is lost.
    pub fn test(&self, id: TransferId) -> bool {
        self.look_once(&mut lock(&self.state), Wanted::AnyOf(&[id]))
    }

    /// Takes back a receive that has not been matched, and returns whether it was one. It is then forgotten.
    pub fn cancel(&self, id: TransferId) -> bool {
        let state = &mut *lock(&self.state);
        let is_cancelled = state.endpoint.cancel(id);
        if is_cancelled {
            state.forget(id);
        }
        is_cancelled
    }

    /// The message that a receive would take now. It waits for nobody, so a lost peer is no error.
    pub fn try_probe(&self, selector: Selector) -> Result<Option<Envelope>> {
        let mut state = self.enter()?;
        if state.endpoint.matcher().probe(selector).is_none() {
            self.progress(&mut state, true);
        }
        self.probed(&state, selector)
    }

    /// Waits for a message, and starts the receive that `receive_for` makes for it, if any. No other thread can take it between.
    pub fn probe(
        &self,
        selector: Selector,
        receive_for: impl FnOnce(Envelope) -> Result<Option<Lent<P>>>,
    ) -> Result<(Envelope, Option<TransferId>)> {
        drop(self.enter()?);
        let mut state = self.wait(Wanted::Message(selector));
        let envelope = self.probed(&state, selector)?.ok_or_else(|| self.cause())?;
        let id = receive_for(envelope)?.map(|request| self.post_in(&mut state, request));
        Ok((envelope, id.transpose()?))
    }

    /// Lets transfers on a window go direct. All ranks adopt the same windows in the same order.
    pub fn adopt(&self, window: &Arc<Window>) {
        lock(&self.state).link.adopt(window);
    }

    /// Takes the lock for a call of the user's.
    #[inline]
    fn enter(&self) -> Result<MutexGuard<'_, State<P>>> {
        thread_local!(static PLACE: u8 = const { 0 });
        self.control.check()?;
        let (thread, mut state) = (PLACE.with(|place| std::ptr::from_ref(place).addr()), lock(&self.state));
        if std::mem::replace(&mut state.last_thread, thread) != thread {
            self.control.callers.note(self.local_rank);
        }
        Ok(state)
    }

    fn probed(&self, state: &State<P>, selector: Selector) -> Result<Option<Envelope>> {
        if state.is_closed { Err(self.cause()) } else { Ok(state.endpoint.matcher().probe(selector)) }
    }

    #[inline]
    fn post_in(&self, state: &mut State<P>, request: Lent<P>) -> Result<TransferId> {
        if state.is_closed {
            return Err(self.cause());
        }
        let (call, matching, direction) = (request.call, request.matching, request.direction());
        let signature = call.transfer_signature(request.buffer(direction).len() as u64);
        // An eager send would never find that out.
        let lost = self
            .control
            .local_rank(call.root)
            .filter(|peer| direction.is_send() && self.control.is_gone(*peer));
        let State { link, endpoint, .. } = state;
        let posted = match direction {
            Direction::Send => endpoint.send(
                &mut **link,
                (call.root, matching.tag),
                signature,
                matching.is_synchronous,
                request,
            ),
            Direction::Receive => {
                endpoint.receive(&mut **link, request.selector(), signature, matching.unit, request)
            }
        };
        let id = posted.map_err(|unequal| self.fail_unequal(unequal)).and_then(|id| link.flush().map(|_| id));
        let id = id.inspect_err(|_| state.close())?;
        let name = self.name_of(state, id);
        if self.net.is_none() {
            self.control.note(self.local_rank, CallName::from(name), &call);
        }
        if let Some(peer) = lost {
            let error = self.fail(self.control.absence(peer).in_call(name));
            state.close();
            return Err(error);
        }
        Ok(id)
    }

    /// Ends a transfer that is settled. A send that was done before its receive hears of a mismatch here too.
    #[inline]
    fn release(&self, state: &mut State<P>, id: TransferId) -> Result<Finished> {
        let progress = *state.endpoint.get(id).0;
        state.forget(id);
        if progress.stage != Stage::Done
            || progress.direction.is_send()
                && self.control.has_failed()
                && self.cause().kind() == ErrorKind::Mismatch
        {
            return Err(self.cause());
        }
        let protocol = match progress.peer {
            Some(peer) if progress.envelope.bytes() > EAGER_LIMIT => {
                state.link.bulk_protocol(progress.direction, peer)
            }
            Some(peer) if self.control.local_rank(peer).is_none() => Protocol::Staged,
            _ => Protocol::Inline,
        };
        Ok(Finished { envelope: progress.envelope, protocol })
    }

    #[cold]
    fn check_can_end(&self, state: &mut State<P>, request: &Request) -> Result<()> {
        while self.progress(state, true) {}
        let (matcher, matching) = (state.endpoint.matcher(), request.matching);
        let signature = request.call.transfer_signature(request.input.len() as u64);
        let envelope = Envelope { source: self.rank, tag: matching.tag, signature, number: 0 };
        let can_end = match request.direction() {
            Direction::Send => {
                envelope.bytes() <= EAGER_LIMIT && !matching.is_synchronous || matcher.expects(&envelope)
            }
            Direction::Receive => matching.is_from_any || matcher.probe(request.selector()).is_some(),
        };
        if can_end || state.is_closed { Ok(()) } else { Err(request.refuse_unmatched(self.rank)) }
    }

    #[inline]
    fn name_of(&self, state: &State<P>, id: TransferId) -> TransferName {
        let progress = state.endpoint.get(id).0;
        let peer = progress.peer.unwrap_or(TransferName::ANY_RANK);
        TransferName::new(self.rank, progress.direction, peer, progress.envelope.number, self.on_gpu)
    }

    /// Why a transfer will never be done.
    #[cold]
    fn cause(&self) -> Error {
        self.control
            .check()
            .err()
            .unwrap_or_else(|| Error::usage("the communicator was dropped before this call ended"))
    }

    #[cold]
    fn fail(&self, error: Error) -> Error {
        let cause = self.control.fail(error, 0);
        self.net.iter().for_each(|net| net.spread_failure());
        cause
    }

    #[cold]
    fn fail_unequal(&self, Unequal(sent, expected): Unequal) -> Error {
        let name = TransferName::new(self.rank, Direction::Receive, sent.source, sent.number, self.on_gpu);
        self.fail(unequal_ends((sent.source, sent.signature), (self.rank, expected), name))
    }

    /// Moves every transfer on, and returns whether anything has moved. After a failure the link is closed.
    #[inline]
    fn progress(&self, state: &mut State<P>, reads_all: bool) -> bool {
        if state.is_closed {
            return false;
        }
        state.looks = state.looks.wrapping_add(1);
        let reads_all = reads_all || state.looks.is_multiple_of(READS_ALL_EVERY);
        let moved =
            state.link.progress_bulk().and_then(|moved| Ok(self.move_frames(state, reads_all)? | moved));
        if moved.as_ref().map_or(true, |moved| !moved && self.control.has_failed()) {
            state.close();
        }
        moved.unwrap_or(false)
    }

    #[inline]
    fn move_frames(&self, State { link, endpoint, .. }: &mut State<P>, reads_all: bool) -> Result<bool> {
        let moved =
            endpoint.progress(&mut **link, reads_all).map_err(|unequal| self.fail_unequal(unequal))?;
        Ok(link.flush()? | moved)
    }
}
