//! How a thread waits for transfers: it polls, then sleeps where it is timed, and fails if it waits in vain.

use std::cell::Cell;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use tutti_base::Error;
use tutti_base::error::{CallName, TransferName};
use tutti_base::op::{Direction, Ptr};
use tutti_base::sync::lock;
use tutti_base::wait::{Backoff, LONGEST_SLEEP, interrupt};
use tutti_plan::Call;
use tutti_plan::p2p::{Selector, Stage};

use super::{P2p, State, TransferId};
use crate::cluster::{Awaited, WaitState};
use crate::node::{HostWait, WaitSite};

/// However much else moves, a wait is timed after so many looks.
const MOST_MOVES: u32 = 256;

/// What ends a wait.
#[derive(Clone, Copy)]
pub(super) enum Wanted<'a> {
    AnyOf(&'a [TransferId]),
    Message(Selector),
}

/// What a wait lacks.
#[derive(PartialEq, Eq)]
struct Stall {
    /// Those of the first transfer that it is for. A probe has no call.
    name: TransferName,
    call: Option<Call>,
    /// Any of these could end it.
    peers: Vec<(usize, Direction, Stage)>,
    /// Changes while a matched transfer moves.
    activity: u64,
    /// Whether it needs a further call of the rank that its name gives.
    needs_a_call: bool,
}

/// Times a stall, for as long as that stays the same.
enum Watch<'a> {
    Node(HostWait<'a>),
    Net(WaitState<TransferName>),
}

impl<P: Ptr> State<P> {
    #[inline]
    fn has(&self, wanted: Wanted<'_>) -> bool {
        match wanted {
            Wanted::AnyOf(ids) => ids.iter().any(|id| self.is_settled(*id)),
            Wanted::Message(selector) => self.is_closed || self.endpoint.matcher().probe(selector).is_some(),
        }
    }
}

impl<P: Ptr> P2p<P> {
    /// Waits on a user's thread, and returns with the lock.
    #[inline]
    pub(super) fn wait(&self, wanted: Wanted<'_>) -> MutexGuard<'_, State<P>> {
        self.wait_before(wanted, &[])
    }

    /// The same for a thread that will wait for the `rest` afterwards, and so fails as soon as one of their peers is lost.
    #[inline]
    pub(super) fn wait_before(&self, wanted: Wanted<'_>, rest: &[TransferId]) -> MutexGuard<'_, State<P>> {
        self.waiters.fetch_add(1, SeqCst);
        let reads_all = matches!(wanted, Wanted::Message(_));
        let judged = Cell::new(None::<Instant>);
        let judge_the_rest = || {
            let since = judged.get().unwrap_or_else(Instant::now);
            let is_due = since.elapsed() > LONGEST_SLEEP;
            judged.set(Some(since).filter(|_| !is_due));
            rest.iter().filter(|_| is_due).for_each(|id| _ = self.test(*id));
        };
        let state = self.wait_until(
            reads_all,
            |state| state.has(wanted),
            |state| self.stall(state, wanted),
            judge_the_rest,
        );
        self.waiters.fetch_sub(1, SeqCst);
        if !state.endpoint.is_idle() {
            self.progress_thread.unpark();
        }
        state
    }

    /// Moves transfers on until `is_over`, which must hold once the link is closed. Only a wait for `ids` is timed.
    /// `between` is called without the lock, at least as often as a sleep ends.
    pub(super) fn serve_until(
        &self,
        ids: impl Fn(&State<P>) -> Vec<TransferId>,
        is_over: impl Fn(&State<P>) -> bool,
        between: impl Fn(),
    ) {
        drop(self.wait_until(false, is_over, |state| self.stall(state, Wanted::AnyOf(&ids(state))), between));
    }

    /// Returns whether a wait would be over. If its peer is lost, the communicator fails.
    pub(super) fn look_once(&self, state: &mut State<P>, wanted: Wanted<'_>) -> bool {
        if !state.has(wanted) {
            self.progress(state, false);
        }
        if let Some(stall) = self.stall(state, wanted)
            && let Some(loss) = self.loss(state, &stall)
        {
            self.progress(state, true);
            self.fail_if_still(state, &stall, self.stall(state, wanted).as_ref(), Some(loss));
        }
        state.has(wanted)
    }

    #[inline]
    fn wait_until(
        &self,
        reads_all: bool,
        is_over: impl Fn(&State<P>) -> bool,
        stall_of: impl Fn(&State<P>) -> Option<Stall>,
        between: impl Fn(),
    ) -> MutexGuard<'_, State<P>> {
        // Taking the lock costs as much as a look, so a rank with a core of its own makes several under it.
        let (spins, looks) =
            if self.net.is_some() || self.control.member_list.is_crowded() { (0, 1) } else { (32, 8) };
        let mut watch = None;
        let mut slept = Backoff::default();
        let mut moves = 0;
        let mut polls = true;
        loop {
            let mut over = None;
            let mut has_news = || {
                let mut state = lock(&self.state);
                let moved = (0..looks).any(|_| self.progress(&mut state, reads_all));
                over = is_over(&state).then_some(state);
                moved || over.is_some()
            };
            let moved = polls && (has_news() || Backoff::default().poll(spins, has_news, || false));
            if let Some(state) = over {
                return state;
            }
            moves = (moves + 1) % MOST_MOVES;
            if moved && moves != 0 && watch.is_none() {
                continue;
            }

            let mut state = lock(&self.state);
            let before = stall_of(&state);
            // A rank sends before it goes, so its frames are read second.
            let loss = before.as_ref().and_then(|stall| self.loss(&mut state, stall));
            state.link.announce_sleep();
            polls = self.progress(&mut state, true) | moved;
            let stall = stall_of(&state);
            before
                .iter()
                .for_each(|before| self.fail_if_still(&mut state, before, stall.as_ref(), loss.clone()));
            if is_over(&state) {
                return state;
            }
            let is_new = watch.take_if(|(watched, _)| Some(&*watched) != stall.as_ref()).is_some();
            let mut longest = if self.net.is_some() { LONGEST_SLEEP } else { interrupt::PERIOD };
            let mut awaited = Vec::new();
            if let Some(stall) = stall.filter(|_| !(is_new && polls)) {
                awaited = self.awaited(&mut state, &stall);
                watch.get_or_insert_with(|| self.watch(stall));
            }
            // Nothing wakes a rank for a peer's first call on it. A poll counts in milliseconds.
            if self.net.is_some() && (awaited.is_empty() || awaited.iter().any(|one| !one.has_connection)) {
                longest = slept.next_pause().max(Duration::from_millis(1));
            }
            let sleep = (!polls).then(|| state.link.sleep(longest));
            drop(state);
            // This may run the user's code. A failure shows in the next look.
            watch.iter_mut().for_each(|(stall, watch)| watch.keep(stall, std::mem::take(&mut awaited)));
            between();
            if !self.control.has_failed() {
                sleep.into_iter().for_each(|sleep| sleep());
            }
        }
    }

    fn stall(&self, state: &State<P>, wanted: Wanted<'_>) -> Option<Stall> {
        let mut peers = Vec::new();
        let mut add = |peer: Option<usize>, direction, stage| match peer {
            Some(peer) => peers.push((peer, direction, stage)),
            None => peers.extend(
                (0..self.size).filter(|peer| *peer != self.rank).map(|peer| (peer, direction, stage)),
            ),
        };
        let (name, call, is_single) = match wanted {
            _ if state.has(wanted) => return None,
            Wanted::AnyOf(ids) => {
                let (first, request) = state.endpoint.get(*ids.first()?);
                let all = || ids.iter().map(|id| state.endpoint.get(*id).0);
                all().for_each(|one| add(one.peer, one.direction, one.stage));
                (self.name_of(state, ids[0]), Some(request.call), all().all(|one| one.peer == first.peer))
            }
            Wanted::Message(Selector { source, .. }) => {
                add(source, Direction::Receive, Stage::Unmatched);
                let source = source.unwrap_or(TransferName::ANY_RANK);
                (TransferName::new(self.rank, Direction::Receive, source, 0, self.on_gpu), None, true)
            }
        };
        let moving = || peers.iter().filter(|(.., stage)| *stage != Stage::Unmatched);
        let activity = moving().map(|(peer, ..)| state.link.activity(*peer)).sum();
        let needs_a_call = is_single && moving().next().is_none();
        Some(Stall { name, call: call.filter(|_| !name.is_from_any()), peers, activity, needs_a_call })
    }

    fn awaited(&self, state: &mut State<P>, stall: &Stall) -> Vec<Awaited> {
        let awaited = |&(peer, direction, stage)| state.link.awaited(peer, direction, stage == Stage::InBulk);
        stall.peers.iter().map(awaited).collect()
    }

    /// The error of a stall one of whose peers has died, or all of whose have left.
    fn loss(&self, state: &mut State<P>, stall: &Stall) -> Option<Error> {
        let control = &self.control;
        let peers = || stall.peers.iter().filter_map(|(peer, ..)| control.local_rank(*peer));
        if let Some(net) = self.net.as_ref().filter(|_| peers().count() < stall.peers.len()) {
            return net.explain_loss(&self.awaited(state, stall)).map(|error| error.in_call(stall.name));
        }
        if self.net.is_some() {
            // No wait is posted, which would make the watchdog look.
            control.look_for_deaths();
        }
        let last = peers().next().filter(|_| peers().all(|peer| control.is_gone(peer)));
        let lost = peers().find(|peer| control.has_died(*peer)).or(last)?;
        Some(control.absence(lost).in_call(stall.name))
    }

    fn fail_if_still(
        &self,
        state: &mut State<P>,
        before: &Stall,
        after: Option<&Stall>,
        loss: Option<Error>,
    ) {
        if let Some(loss) = loss.filter(|_| after == Some(before)) {
            self.fail(loss);
            state.close();
        }
    }

    fn watch(&self, stall: Stall) -> (Stall, Watch<'_>) {
        let watch = match &self.net {
            Some(net) => Watch::Net(WaitState::new(net, stall.name, stall.call)),
            None => Watch::Node(HostWait::new(&self.control, self.local_rank, WaitSite::Connection)),
        };
        (stall, watch)
    }
}

impl Watch<'_> {
    fn keep(&mut self, stall: &Stall, awaited: Vec<Awaited>) {
        match self {
            Self::Node(wait) => {
                let peer = if stall.name.is_from_any() { stall.name.to } else { stall.peers[0].0 };
                wait.keep(CallName::from(stall.name).number, peer, stall.needs_a_call);
            }
            Self::Net(wait_state) => {
                if !stall.needs_a_call {
                    wait_state.note_progress();
                }
                let _ = wait_state.keep_for_any(awaited);
            }
        }
    }
}
