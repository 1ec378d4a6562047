//! One rank's attempt at a shrink: whom it follows, and which decision it takes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tutti_base::{Error, ErrorKind, Result};
use tutti_plan::hosts::HostTopology;

use super::Membership;
use super::coordinator::Coordinator;
use super::message::{Decision, JoinRequest, Message, Role};
use crate::shrink::{Rivals, left_out, no_quorum};

/// How long a suspect still has to come. The news of a failure must reach it first, perhaps by a retransmission.
pub(super) const LAST_CHANCE: Duration = Duration::from_millis(500);
const HEARTBEAT: Duration = Duration::from_millis(500);
/// How long a coordinator may be silent while its follower has somewhere else to go.
const SILENCE: Duration = Duration::from_secs(1);
/// How much longer than its coordinator a rank waits, and how long a coordinator waits that has taken over from a silent one.
const MARGIN: Duration = Duration::from_secs(2);

/// What an attempt begins with.
pub(crate) struct Attempt<'a> {
    pub(crate) me: usize,
    pub(crate) topology: &'a HostTopology,
    /// The ranks that count for a quorum, unless they have ended or are stopped. They ascend.
    pub(crate) counted: Vec<usize>,
    /// The ranks that get only a last chance, at first those that a timeout has named.
    pub(crate) suspects: BTreeSet<usize>,
    pub(crate) timeout: Duration,
    /// Those of the shrink that made this communicator, while that is unconfirmed.
    pub(crate) rivals: Rivals,
}

/// What a rank's control service knows at one moment.
pub(crate) struct View {
    /// The time since the attempt began.
    pub(crate) now: Duration,
    /// The ranks that have ended, or are cut off.
    pub(crate) gone: BTreeSet<usize>,
    pub(crate) request: JoinRequest,
    /// Whether the communicator has failed.
    pub(crate) has_failed: bool,
}

pub(crate) struct Survivor<'a> {
    attempt: Attempt<'a>,
    /// No rank below this one is asked to coordinate, though it is followed if it does.
    first_candidate: usize,
    /// The coordinator that it follows, which may be itself.
    coordinator: Option<usize>,
    /// When it last heard from that one, or turned to it.
    last_heard: Duration,
    /// Its work while it coordinates.
    coordinating: Option<Coordinator>,
    /// How many attempts in a row it has made without a quorum. Ranks that have made no more are expected to call again too.
    refusals: u32,
    /// The ranks that have gone, and those that have given up for lack of a quorum.
    gone: BTreeSet<usize>,
    /// Those that have had a heartbeat lately, and since when.
    heartbeats: (BTreeSet<usize>, Duration),
}

impl Membership {
    /// The ranks that an attempt counts, out of `size`.
    pub(crate) fn counted(&self, me: usize, size: usize, unwanted: &[usize]) -> Result<Vec<usize>> {
        let last = self.settled.as_ref().filter(|last| last.is_final);
        let mut counted = last.map_or_else(|| (0..size).collect(), |last| last.members.clone());
        let unwanted = BTreeSet::from_iter(unwanted);
        counted.retain(|rank| !unwanted.contains(rank));
        if counted.contains(&me) { Ok(counted) } else { Err(left_out(me, &counted)) }
    }
}

impl Attempt<'_> {
    fn counts(&self, rank: usize) -> bool {
        self.counted.binary_search(&rank).is_ok()
    }
}

impl<'a> Survivor<'a> {
    pub(crate) fn new(attempt: Attempt<'a>, membership: &mut Membership) -> Self {
        membership.present.clear();
        Self {
            attempt,
            first_candidate: 0,
            coordinator: None,
            last_heard: Duration::ZERO,
            coordinating: None,
            refusals: std::mem::take(&mut membership.refusals),
            gone: BTreeSet::new(),
            heartbeats: Default::default(),
        }
    }

    /// The ranks that hold it up. A coordinator that answers is not among them.
    pub(crate) fn awaited(&self, now: Duration) -> &[usize] {
        match &self.coordinating {
            Some(coordinating) => &coordinating.awaited,
            None if now - self.last_heard > SILENCE => self.coordinator.as_slice(),
            None => &[],
        }
    }

    /// The ranks that may live, and that a decision of its own has left out.
    pub(crate) fn left_out(&self) -> &[usize] {
        self.coordinating.as_ref().map_or(&[], |coordinating| &coordinating.left_out)
    }

    /// Does all that is due, and returns the decision once it has taken one.
    pub(crate) fn advance(&mut self, membership: &mut Membership, view: &View) -> Result<Option<Decision>> {
        self.note_news(membership, view);
        let offer = self.find_offer(membership, view)?;
        if offer.is_none() {
            self.check_refusal(membership, view)?;
        }
        self.give_up_if_silent(membership, view, offer.is_some());

        let preferred = self.preferred_coordinator(membership);
        let is_bound = self.coordinator.is_some_and(|coordinator| {
            membership.may_be_counted_by(coordinator) && !view.request.ended.contains(&coordinator)
        });
        match offer {
            Some((sender, decision)) if !is_bound || Some(sender) == self.coordinator => {
                return Ok(Some(self.take(membership, decision)));
            }
            None if !is_bound || Some(preferred) == self.coordinator => {
                self.follow(membership, view, preferred)
            }
            _ => membership.take_roles(BTreeMap::new()),
        }
        self.send_heartbeats(membership, view.now);

        let Some(coordinating) = &mut self.coordinating else { return Ok(None) };
        let Some(decision) = coordinating.decide(&self.attempt, membership, view)? else {
            return Ok(None);
        };
        let decision = self.take(membership, decision);
        if decision.has(self.attempt.me) {
            Ok(Some(decision))
        } else {
            Err(left_out(self.attempt.me, &decision.members))
        }
    }

    /// Ends its roles, once the attempt is over.
    pub(crate) fn end(&self, membership: &mut Membership, error: Option<&Error>) {
        let mut roles = BTreeMap::new();
        if error.is_some_and(|error| error.kind() == ErrorKind::NoQuorum) {
            membership.refusals = self.refusals.saturating_add(1);
            roles.extend(membership.statuses.keys().map(|peer| (*peer, Role::Refused(membership.refusals))));
        }
        membership.take_roles(roles);
    }

    fn note_news(&mut self, membership: &mut Membership, view: &View) {
        for rank in std::mem::take(&mut membership.present) {
            self.attempt.suspects.remove(&rank);
            if Some(rank) == self.coordinator {
                self.last_heard = view.now;
            }
        }
        self.gone.clone_from(&view.gone);
        // While the communicator works, an earlier refusal says nothing of this shrink.
        for (peer, role) in membership.roles_heard().filter(|_| view.has_failed) {
            if matches!(role, Role::Refused(refusals) if *refusals > self.refusals) {
                self.gone.insert(peer);
                self.attempt.suspects.insert(peer);
            }
        }
    }

    /// A decision for this attempt, and who has sent it. It fails if the others have gone on without this rank.
    fn find_offer(&self, membership: &Membership, view: &View) -> Result<Option<(usize, Decision)>> {
        let me = self.attempt.me;
        if let Some(last) = membership.settled.as_ref().filter(|last| !last.has(me)) {
            return Err(left_out(me, &last.members));
        }
        if membership.went_on.iter().any(|rank| self.attempt.counts(*rank)) {
            return Err(left_out(me, &membership.went_on));
        }
        let from_coordinator = self.coordinator.and_then(|rank| membership.offered.get_key_value(&rank));
        let missed = membership.missed.as_ref().map(|missed| (&me, missed));
        let mut offers = from_coordinator.into_iter().chain(missed).chain(&membership.offered);
        match (offers.find(|(_, decision)| decision.is_for(&view.request.peer_address)), &membership.missed) {
            (Some((sender, decision)), _) => Ok(Some((*sender, decision.clone()))),
            // It was for an attempt that this rank gave up.
            (None, Some(missed)) => {
                Err(left_out(me, &Vec::from_iter(missed.members.iter().copied().filter(|rank| *rank != me))))
            }
            (None, None) => Ok(None),
        }
    }

    /// Fails if its coordinator has no quorum.
    fn check_refusal(&self, membership: &Membership, view: &View) -> Result<()> {
        let refusal = self.coordinator.and_then(|coordinator| membership.refused.get(&coordinator));
        match refusal.filter(|refusal| refusal.peer_address == view.request.peer_address) {
            Some(refusal) => Err(no_quorum(&refusal.members, &refusal.absent)),
            None => Ok(()),
        }
    }

    fn give_up_if_silent(&mut self, membership: &mut Membership, view: &View, has_offer: bool) {
        let Some(coordinator) = self.coordinator.filter(|rank| *rank != self.attempt.me) else { return };
        let patience = if self.attempt.suspects.contains(&coordinator) {
            LAST_CHANCE
        } else if has_offer
            || self.gone.contains(&coordinator)
            || self.coordinators(membership).any(|rank| rank != coordinator)
        {
            SILENCE
        } else {
            self.attempt.timeout + MARGIN
        };
        let silence = view.now - self.last_heard;
        if silence > patience {
            membership.forget_role(coordinator);
            self.pass_over_ranks_below(coordinator + 1);
            self.attempt.suspects.insert(coordinator);
            if silence > self.attempt.timeout {
                self.attempt.timeout = self.attempt.timeout.min(MARGIN);
            }
        }
    }

    fn pass_over_ranks_below(&mut self, rank: usize) {
        self.first_candidate = rank.clamp(self.first_candidate, self.attempt.me);
    }

    /// The peers that coordinate, of those that it counts and can reach, ascending.
    fn coordinators(&self, membership: &Membership) -> impl Iterator<Item = usize> {
        let peers =
            membership.roles_heard().filter(|(_, role)| **role == Role::Coordinator).map(|(peer, _)| peer);
        peers.filter(|peer| self.attempt.counts(*peer) && !self.gone.contains(peer))
    }

    /// The ranks that it counts and can reach, ascending.
    fn reachable(&self) -> impl Iterator<Item = usize> {
        self.attempt.counted.iter().copied().filter(|rank| !self.gone.contains(rank))
    }

    /// The lowest rank that coordinates, or else the one that should.
    fn preferred_coordinator(&self, membership: &Membership) -> usize {
        let me = self.attempt.me;
        let candidate = self.reachable().find(|rank| *rank >= self.first_candidate).unwrap_or(me);
        match self.coordinators(membership).next() {
            Some(lowest) if candidate == me => lowest.min(me),
            Some(lowest) => lowest,
            None => candidate,
        }
    }

    fn follow(&mut self, membership: &mut Membership, view: &View, coordinator: usize) {
        let me = self.attempt.me;
        if self.coordinator.replace(coordinator) != Some(coordinator) {
            self.last_heard = view.now;
            self.coordinating = (coordinator == me).then(|| Coordinator::new(view.now));
            self.pass_over_ranks_below(coordinator);
            // The next candidates may be cut off too, which should not take a host timeout for each to find.
            let lost = self.attempt.counted.partition_point(|rank| *rank < coordinator);
            let next = self.reachable().filter(|rank| (coordinator + 1..me).contains(rank));
            membership.tell(next.take(16 * lost), &Message::Heartbeat);
        }
        membership.take_roles(if coordinator == me {
            self.reachable().filter(|rank| *rank != me).map(|rank| (rank, Role::Coordinator)).collect()
        } else {
            BTreeMap::from([(coordinator, Role::Follower(view.request.clone()))])
        });
    }

    /// Shows the ranks that follow it that their wait is not in vain.
    fn send_heartbeats(&mut self, membership: &mut Membership, now: Duration) {
        if now - self.heartbeats.1 > HEARTBEAT {
            self.heartbeats = (BTreeSet::new(), now);
        }
        let followers = membership.roles_heard().filter(|(_, role)| matches!(role, Role::Follower(_)));
        let due =
            Vec::from_iter(followers.map(|(peer, _)| peer).filter(|peer| self.heartbeats.0.insert(*peer)));
        membership.tell(due, &Message::Heartbeat);
    }

    /// Settles on a decision, and passes it on to those that could miss it.
    fn take(&self, membership: &mut Membership, decision: Decision) -> Decision {
        let Attempt { me, topology, .. } = self.attempt;
        let mut told = BTreeSet::new();
        if self.coordinating.is_some() {
            told.extend(0..topology.ranks());
        } else {
            // The next coordinators must hear of it even if this rank leaves at once, and so must a stopped rank that it vouched for.
            told.extend(decision.members.iter().take(3));
            told.extend(topology.beside(me).iter().filter(|rank| !decision.has(**rank)));
            told.extend(membership.peers_in_shrink());
        }
        told.retain(|rank| *rank != me && (decision.is_final || decision.has(*rank)));
        membership.tell(told, &Message::Decision(decision.clone()));
        membership.taken.insert(decision.addresses.salt);
        membership.missed = None;
        membership.settled = Some(decision.clone());
        decision
    }
}
