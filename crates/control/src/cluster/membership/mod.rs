//! How survivors on several hosts agree on who is left. Nothing here touches a socket or reads a clock.
//!
//! **The common case.** Each survivor opens new listeners, and sends their address to the *coordinator*: the lowest rank that it
//! has not given up. The coordinator announces itself to all that it can reach. Once they have all acknowledged that, and if they
//! are a quorum, it sends them a decision, which is the new communicator's address table.
//!
//! **Two coordinators.** Ranks may differ on who can be reached, as when a partition heals. Then each goes to the lowest coordinator
//! that it hears from, and a coordinator gives way to a lower one. A follower leaves only once its coordinator has acknowledged its
//! withdrawal, or has fallen silent. So two coordinators that it can reach never both count it.
//!
//! **A coordinator that dies** may have told only some its decision. So each rank keeps its last one, and answers the next
//! coordinator with it. That one finds its own address there, and hands it on. A rank that leaves says which decision it took, so
//! that nobody takes it to have ended.
//!
//! **A coordinator that is cut off** as it decides may still count a rank that has turned to another. So a decision names its
//! rivals, and until a collective has shown that all members took it, they count against the new communicator's shrinks too. Nor
//! does a closed listener show until then that a member has ended: see `service/succession.rs`.

mod coordinator;
mod message;
#[cfg(test)]
mod simulation;
mod survivor;

use std::collections::{BTreeMap, BTreeSet};

use message::{NoQuorum, Role, Status};

pub(crate) use message::{Decision, JoinRequest, Message};
pub(crate) use survivor::{Attempt, Survivor, View};

/// The latest statuses between this rank and one peer.
#[derive(Default)]
struct Statuses {
    told: Status,
    heard: Status,
}

impl Statuses {
    fn is_acknowledged(&self) -> bool {
        self.heard.acknowledges == self.told.version
    }
}

/// What a rank keeps from one attempt to the next. Its control service answers peers from it at any time.
#[derive(Default)]
pub(crate) struct Membership {
    /// The messages to send, and to whom.
    pub(crate) outbox: Vec<(usize, Message)>,
    statuses: BTreeMap<usize, Statuses>,
    /// The peers that have shown themselves in a shrink since this rank last looked.
    present: BTreeSet<usize>,
    /// The latest that each peer has sent.
    offered: BTreeMap<usize, Decision>,
    refused: BTreeMap<usize, NoQuorum>,
    /// The latest that this rank has taken, or a final one that leaves it out.
    settled: Option<Decision>,
    /// The ranks that have left for a communicator without this one.
    went_on: Vec<usize>,
    /// A decision that has this rank, which a peer has left for, and which this rank has not taken.
    missed: Option<Decision>,
    /// The salts of the decisions that it has taken.
    taken: BTreeSet<[u8; 16]>,
    /// The salt of the decision that each peer has left for.
    parted: BTreeMap<usize, [u8; 16]>,
    /// How many attempts in a row have ended without a quorum, unless another has begun.
    pub(crate) refusals: u32,
}

impl Membership {
    pub(crate) fn hear(&mut self, me: usize, peer: usize, message: Message) {
        if message.is_from_shrink() {
            self.present.insert(peer);
        }
        match message {
            Message::Status(status) => self.hear_status(peer, status),
            Message::Heartbeat => {}
            Message::Decision(decision) => {
                if decision.excludes_for_good(me) {
                    self.stay_out(decision.clone());
                }
                self.offered.insert(peer, decision);
            }
            Message::NoQuorum(refusal) => drop(self.refused.insert(peer, refusal)),
            Message::WentOn(decision) => self.hear_went_on(me, peer, decision),
        }
    }

    fn hear_went_on(&mut self, me: usize, peer: usize, decision: Decision) {
        self.parted.insert(peer, decision.addresses.salt);
        if self.taken.contains(&decision.addresses.salt) {
            return;
        }
        if decision.has(me) {
            self.missed = Some(decision);
        } else if decision.is_final {
            self.stay_out(decision);
        } else {
            self.went_on = decision.members;
        }
    }

    /// Settles on a final decision without this rank. The peers that wait for it may not have heard of that.
    fn stay_out(&mut self, decision: Decision) {
        if self.settled.as_ref().is_none_or(|last| last.addresses.salt != decision.addresses.salt) {
            self.tell(self.peers_in_shrink(), &Message::Decision(decision.clone()));
        }
        self.settled = Some(decision);
    }

    /// Whether a peer has left for a communicator that this rank has not entered.
    pub(crate) fn has_gone_elsewhere(&self, peer: usize) -> bool {
        self.parted.get(&peer).is_some_and(|salt| !self.taken.contains(salt))
    }

    fn hear_status(&mut self, peer: usize, mut status: Status) {
        let answer = self.settled.as_ref().filter(|last| match &status.role {
            Role::None | Role::Refused(_) => false,
            Role::Coordinator => true,
            Role::Follower(request) => last.is_for(&request.peer_address) || last.excludes_for_good(peer),
        });
        if let Some(decision) = answer {
            self.outbox.push((peer, Message::Decision(decision.clone())));
            // A request that has its answer must not get a second.
            if status.role != Role::Coordinator {
                status.role = Role::None;
            }
        }
        let heard = &mut self.statuses.entry(peer).or_default().heard;
        if (status.version, status.acknowledges) >= (heard.version, heard.acknowledges) {
            *heard = status;
        }
        if self.refusals > 0 {
            self.take_role(peer, Role::Refused(self.refusals));
        }
    }

    /// What a new connection to a peer begins with, since an older one may have lost it.
    pub(crate) fn greeting(&self, peer: usize) -> Option<Message> {
        self.statuses.get(&peer).map(|statuses| Message::Status(statuses.told.clone()))
    }

    /// What a rank that leaves must tell its peers first, so that they do not take it to have ended.
    pub(crate) fn went_on_message(&self, me: usize) -> Option<Message> {
        self.settled.clone().filter(|decision| decision.has(me)).map(Message::WentOn)
    }

    /// Takes these roles, and none towards other peers.
    fn take_roles(&mut self, mut roles: BTreeMap<usize, Role>) {
        self.statuses.keys().for_each(|peer| _ = roles.entry(*peer).or_default());
        roles.into_iter().for_each(|(peer, role)| self.take_role(peer, role));
    }

    /// Tells the peer if that is a change, or if there is news from it to acknowledge.
    fn take_role(&mut self, peer: usize, role: Role) {
        let Statuses { told, heard } = self.statuses.entry(peer).or_default();
        let has_changed = role != told.role;
        if has_changed || role.is_in_shrink() && told.acknowledges != heard.version {
            *told =
                Status { role, version: told.version + u64::from(has_changed), acknowledges: heard.version };
            self.outbox.push((peer, Message::Status(told.clone())));
        }
    }

    /// The role that each peer has towards this rank.
    fn roles_heard(&self) -> impl Iterator<Item = (usize, &Role)> {
        self.statuses.iter().map(|(peer, statuses)| (*peer, &statuses.heard.role))
    }

    /// The peers that follow this rank, or coordinate.
    fn peers_in_shrink(&self) -> Vec<usize> {
        self.roles_heard().filter(|(_, role)| role.is_in_shrink()).map(|(peer, _)| peer).collect()
    }

    /// The peers that follow this rank, and know it to be their coordinator.
    fn followers(&self) -> impl Iterator<Item = (usize, &JoinRequest)> {
        self.statuses.iter().filter_map(|(peer, statuses)| {
            match (&statuses.told.role, &statuses.heard.role) {
                (Role::Coordinator, Role::Follower(request)) if statuses.is_acknowledged() => {
                    Some((*peer, request))
                }
                _ => None,
            }
        })
    }

    /// Whether a peer might make a decision with this rank as its follower.
    fn may_be_counted_by(&self, peer: usize) -> bool {
        self.statuses.get(&peer).is_some_and(|statuses| {
            let is_released = statuses.told.role == Role::None && statuses.is_acknowledged();
            statuses.heard.role == Role::Coordinator && !is_released
        })
    }

    /// Disregards a peer's role until it is heard from again.
    fn forget_role(&mut self, peer: usize) {
        self.statuses.entry(peer).and_modify(|statuses| statuses.heard.role = Role::None);
    }

    fn tell(&mut self, peers: impl IntoIterator<Item = usize>, message: &Message) {
        self.outbox.extend(peers.into_iter().map(|peer| (peer, message.clone())));
    }
}
