//! The waits that the ranks of one host have posted, and whom each cannot end without.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::deadlock;
use tutti_base::Error;
use tutti_base::error::CallName;
use tutti_base::wait::Deadline;
use tutti_plan::Call;

use super::{Control, WaitSite};
use crate::blame::{self, Blame, PeerState, PeerStatus};

/// A call that waits for a peer.
#[derive(Clone, Copy)]
pub struct Wait {
    pub rank: usize,
    pub site: WaitSite,
    pub number: u64,
    pub peer: usize,
}

impl Wait {
    /// A wait for a word of a heap names its own rank, since any may write the word.
    fn is_for_anybody(self) -> bool {
        self.call().is_of_heap() && self.peer == self.rank
    }

    pub(crate) fn call(self) -> CallName {
        CallName { on_gpu: self.site.is_for_gpu(), number: self.number }
    }
}

/// How much later than the monitor a waiter calls a timeout.
const MONITORS_LEAD: Duration = Duration::from_millis(300);

/// A thread's long wait on the host. It is posted until this is dropped.
pub struct HostWait<'a> {
    control: &'a Control,
    rank: usize,
    site: WaitSite,
    deadline: Deadline,
}

impl<'a> HostWait<'a> {
    pub fn new(control: &'a Control, rank: usize, site: WaitSite) -> Self {
        Self { control, rank, site, deadline: Deadline::start() }
    }

    /// Comes before each sleep.
    pub fn keep(&mut self, number: u64, peer: usize, needs_a_call: bool) {
        let Self { control, rank, site, .. } = *self;
        let wait = Wait { rank, site, number, peer };
        control.post(wait, needs_a_call);
        // The monitor's clock starts again whenever another thread's wait ends, so this one backs it up.
        if self.deadline.waited() > control.statuses()[rank].timeout() + MONITORS_LEAD {
            control.time_out(wait);
        }
        control.heed_interrupt(rank);
    }
}

impl Drop for HostWait<'_> {
    fn drop(&mut self) {
        self.control.statuses()[self.rank].wait(self.site).end();
    }
}

/// Reads peers' waits from shared memory, and follows each rank's once.
struct PostedWaits<'a> {
    control: &'a Control,
    seen: Vec<usize>,
    /// If only the waits of stuck ranks count, whether those are on GPUs.
    stuck_on_gpu: Option<bool>,
}

impl PeerStatus for PostedWaits<'_> {
    fn state(&mut self, peer: usize) -> PeerState {
        let control = self.control;
        let wait = self
            .stuck_on_gpu
            .map_or_else(|| control.waits_of(peer).next(), |on_gpu| control.stuck_in(peer, on_gpu));
        match wait {
            _ if control.statuses()[peer].has_stopped() => PeerState::Stopped,
            None => PeerState::Running,
            Some(_) if self.seen.contains(&peer) => PeerState::Waiting(Blame::back_to(peer)),
            Some(wait) => {
                self.seen.push(peer);
                PeerState::Waiting(
                    Blame::of(control.missed_by(wait), self).through(peer, control.title(wait)),
                )
            }
        }
    }
}

impl Control {
    /// Posts this thread's wait on the host. Only one that `needs_a_call` of its peer can be in a deadlock.
    pub fn post(&self, Wait { rank, site, number, peer }: Wait, needs_a_call: bool) {
        let status = &self.statuses()[rank];
        status.waiters[site as usize].store(if needs_a_call { self.callers.note(rank) } else { 0 }, Relaxed);
        status.wait(site).post(number, peer);
    }

    /// Tells a wait from its rank's others.
    fn stuck_word(&self, wait: Wait) -> u64 {
        (wait.site as u64 + 1) << 32
            | u64::from(self.statuses()[wait.rank].wait(wait.site).ended.load(Relaxed))
    }

    /// Shows peers whether a rank of this process is stuck in a wait that has stood still for long.
    pub(super) fn note_if_stuck(&self, wait: Wait) {
        let (status, word) = (&self.statuses()[wait.rank], self.stuck_word(wait));
        let is_alone = |waiter| waiter != 0 && self.callers.is_alone(waiter, wait.rank);
        let is_stuck = !wait.call().is_of_heap()
            && (wait.site.is_for_gpu() || is_alone(status.waiters[wait.site as usize].load(Relaxed)));
        status.stuck[usize::from(wait.site.is_for_gpu())].store(if is_stuck { word } else { 0 }, Relaxed);
    }

    fn stuck_in(&self, rank: usize, on_gpu: bool) -> Option<Wait> {
        let mut waits = self.waits_of(rank).filter(|wait| wait.site.is_for_gpu() == on_gpu);
        let noted = self.statuses()[rank].stuck[usize::from(on_gpu)].load(Relaxed);
        waits.next().filter(|wait| waits.next().is_none() && noted == self.stuck_word(*wait))
    }

    /// The error of a transfer that seems to be in a deadlock.
    pub(super) fn deadlock(&self, wait: Wait) -> Option<Error> {
        let call = Some(wait.call()).filter(|call| call.is_transfer())?;
        self.stuck_in(wait.rank, call.on_gpu)?;
        let peers = self.missed_by(wait);
        let mut waits = PostedWaits { control: self, seen: vec![wait.rank], stuck_on_gpu: Some(call.on_gpu) };
        let blame =
            Some(Blame::of(peers.iter().copied(), &mut waits)).filter(|blame| blame.late.is_empty())?;
        Some(
            deadlock::error(wait.rank, (&self.title(wait), self.recorded(wait)), &peers, &blame)
                .in_call(call),
        )
    }

    /// A receive from any rank is not told apart from the rank's earlier ones.
    pub(crate) fn recorded(&self, wait: Wait) -> Option<Call> {
        self.statuses()[wait.rank].flight_recorder.find(wait.call()).filter(|_| !wait.call().is_from_any())
    }

    /// What a rank has posted at one site.
    pub(super) fn wait_on(&self, rank: usize, site: WaitSite) -> Option<Wait> {
        let (number, peer) = self.statuses()[rank].wait(site).read()?;
        (peer < self.statuses().len()).then_some(Wait { rank, site, number, peer })
    }

    pub(super) fn waits_of(&self, rank: usize) -> impl Iterator<Item = Wait> {
        WaitSite::ALL.into_iter().filter_map(move |site| self.wait_on(rank, site))
    }

    /// The ranks that a wait cannot end without. A collective awaits one peer at a time, but needs them all.
    fn missed_by(&self, wait: Wait) -> Vec<usize> {
        let (call, statuses) = (wait.call(), self.statuses());
        if call.is_of_heap() || call.is_from_any() {
            let mut others: Vec<_> = (0..statuses.len()).filter(|rank| *rank != wait.rank).collect();
            others.retain(|rank| wait.peer == wait.rank && !self.is_gone(*rank));
            return if others.is_empty() { vec![wait.peer] } else { others };
        }
        let is_behind =
            |rank: usize| statuses[rank].has_stopped() || !statuses[rank].flight_recorder.has_reached(call);
        // A stream may be far behind the calls that were made on it.
        let is_idle = |rank| call.on_gpu && !self.waits_of(rank).any(|wait| wait.site.is_for_gpu());
        let peers = || (0..statuses.len()).filter(|rank| *rank != wait.rank && !call.is_transfer());
        let suspects = [
            peers().filter(|rank| is_behind(*rank)).collect(),
            peers().filter(|rank| is_idle(*rank)).collect(),
        ];
        suspects.into_iter().find(|ranks: &Vec<_>| !ranks.is_empty()).unwrap_or(vec![wait.peer])
    }

    /// A rank that a wait for anybody seems lost without: one that has died, or that has left while all the rest wait.
    pub(super) fn lost_by(&self, wait: Wait) -> Option<usize> {
        if !wait.is_for_anybody() {
            return None;
        }
        let mut ranks = 0..self.statuses().len();
        let all_wait = ranks.clone().all(|rank| self.is_gone(rank) || self.waits_of(rank).next().is_some());
        let dead = ranks.clone().find(|rank| self.has_died(*rank));
        dead.or_else(|| ranks.find(|rank| all_wait && self.is_gone(*rank)))
    }

    pub(super) fn has_dead(&self) -> bool {
        (0..self.statuses().len()).any(|rank| self.has_died(rank))
    }

    /// The ranks at fault, and the words that complete "waited for ...".
    fn blame(&self, wait: Wait) -> (Vec<usize>, String) {
        let peers = self.missed_by(wait);
        let blame = Blame::of(
            peers.iter().copied(),
            &mut PostedWaits { control: self, seen: vec![wait.rank], stuck_on_gpu: None },
        );
        let (ranks, mut story) = blame.explain(&self.title(wait), &peers);
        let is_in_its_process =
            |rank: &usize| self.member_list.leader_of(*rank) == self.member_list.leader_of(wait.rank);
        if wait.site == WaitSite::Kernel && blame.late.keys().any(is_in_its_process) {
            story +=
                "; this very wait holds up any thread of its process that loads a kernel or frees GPU memory";
        }
        (ranks, story)
    }

    fn title(&self, wait: Wait) -> String {
        blame::title(wait.call(), self.recorded(wait))
    }

    /// The words that complete "waits in ...".
    pub(super) fn story(&self, wait: Wait) -> String {
        format!("{} for {}", self.title(wait), self.blame(wait).1)
    }

    pub(super) fn warning(&self, wait: Wait, waited: Duration) -> String {
        blame::warning(&self.title(wait), waited, &self.blame(wait).1)
    }

    /// Fails the communicator because a wait has lasted its rank's timeout.
    pub fn time_out(&self, wait: Wait) {
        if self.spans_hosts() {
            // Only the control service could tell who is late.
            let error = blame::timed_out(None, &self.statuses()[wait.rank], "its peers");
            return drop(
                self.fail(error.on_rank(self.name(wait.rank)).in_call(self.call_name(wait.call())), 0),
            );
        }
        let (status, (late, story)) = (&self.statuses()[wait.rank], self.blame(wait));
        let error = blame::timed_out(self.recorded(wait), status, &story);
        self.fail(error.blaming(late).in_call(wait.call()), 0);
    }
}
