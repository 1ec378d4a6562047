//! A coordinator's part of a shrink: whom it waits for, and what it decides.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tutti_base::Result;
use tutti_base::os::process::random;
use tutti_plan::hosts::HostTopology;

use super::Membership;
use super::message::{Decision, JoinRequest, Message, NoQuorum};
use super::survivor::{Attempt, LAST_CHANCE, View};
use crate::cluster::AddressList;
use crate::shrink::{Rivals, no_quorum};

/// How long a coordinator without a quorum waits to hear that absent ranks are stopped, have ended, or are back.
const INQUIRY: Duration = Duration::from_millis(1200);
/// How long it waits for a sign of a firewall, if its quorum rests on closed ports. Each rank probes within that time.
const FIREWALL_CHECK: Duration = Duration::from_millis(500);

type Requests<'a> = BTreeMap<usize, &'a JoinRequest>;

pub(super) struct Coordinator {
    began: Duration,
    /// Since when it has had nobody to wait for, and how many had come then.
    complete: Option<(Duration, usize)>,
    pub(super) awaited: Vec<usize>,
    /// The ranks that may live, and that its decision has left out.
    pub(super) left_out: Vec<usize>,
}

impl Coordinator {
    pub(super) fn new(now: Duration) -> Self {
        Self { began: now, complete: None, awaited: Vec::new(), left_out: Vec::new() }
    }

    /// Decides, once there is nobody to wait for.
    pub(super) fn decide(
        &mut self,
        attempt: &Attempt<'_>,
        membership: &mut Membership,
        view: &View,
    ) -> Result<Option<Decision>> {
        let requests: Requests<'_> = membership.followers().chain([(attempt.me, &view.request)]).collect();
        let known_ended = known_ended(&requests);
        let presumed_ended = &presumed_ended(&requests) - &known_ended;
        let ended = &known_ended | &presumed_ended;
        let has_time = |rank: &usize| {
            view.now - self.began
                < if attempt.suspects.contains(rank) { LAST_CHANCE } else { attempt.timeout }
        };
        let living = attempt.counted.iter().copied().filter(|rank| !ended.contains(rank));
        let missing = living.clone().filter(|rank| !requests.contains_key(rank));
        self.awaited = missing.filter(|rank| !view.gone.contains(rank) && has_time(rank)).collect();
        self.complete.take_if(|(_, count)| !self.awaited.is_empty() || *count != requests.len());
        if !self.awaited.is_empty() {
            return Ok(None);
        }
        let waited = view.now - self.complete.get_or_insert((view.now, requests.len())).0;

        let members = connected(attempt.topology, &requests);
        let stopped = BTreeSet::from_iter(members.iter().flat_map(|rank| &requests[rank].stopped));
        let left_out = Vec::from_iter(living.filter(|rank| members.binary_search(rank).is_err()));
        let absent = Vec::from_iter(left_out.iter().copied().filter(|rank| !stopped.contains(rank)));
        let rivals = Rivals::of(&members, &absent).and(attempt.rivals);
        if !absent.is_empty() && rivals.outnumber(members.len()) {
            if waited < INQUIRY {
                return Ok(None);
            }
            let refusal = |request: &JoinRequest| {
                let (members, absent) = (members.clone(), absent.clone());
                Message::NoQuorum(NoQuorum { peer_address: request.peer_address, members, absent })
            };
            let refusals =
                Vec::from_iter(membership.followers().map(|(rank, request)| (rank, refusal(request))));
            membership.outbox.extend(refusals);
            return Err(no_quorum(&members, &absent));
        }
        let doubtful = |rank: &usize| absent.binary_search(rank).is_ok() || presumed_ended.contains(rank);
        let doubtful = Vec::from_iter(attempt.counted.iter().copied().filter(doubtful));
        if waited < FIREWALL_CHECK && Rivals::of(&members, &doubtful).outnumber(members.len()) {
            return Ok(None);
        }
        let peer_addresses = members.iter().map(|rank| requests[rank].peer_address).collect();
        let addresses = AddressList { salt: random()?, peer_addresses };
        let is_final = view.has_failed || !left_out.is_empty();
        self.left_out = left_out;
        Ok(Some(Decision { members, addresses, is_final, rivals }))
    }
}

/// The ranks that have ended without going on as another job.
fn known_ended(requests: &Requests<'_>) -> BTreeSet<usize> {
    requests.values().flat_map(|request| &request.ended).copied().collect()
}

/// The ranks that count as ended because their ports are closed.
fn presumed_ended(requests: &Requests<'_>) -> BTreeSet<usize> {
    // Behind a firewall the other side may live. During an outage it may have shrunk, and run to its end.
    if requests.values().any(|request| request.suspects_network) {
        return BTreeSet::new();
    }
    requests.values().flat_map(|request| &request.ended_without_notice).copied().collect()
}

/// Leaves hosts out until all that are left reach each other. Otherwise the new communicator would fail as the last did.
fn connected(topology: &HostTopology, requests: &Requests<'_>) -> Vec<usize> {
    let host_of = |rank: usize| topology.host_of(rank);
    let mut ranks = Vec::from_iter(requests.keys().copied());
    loop {
        let mut broken = BTreeMap::<usize, BTreeSet<usize>>::new();
        for rank in &ranks {
            let peers = requests[rank].unreachable.iter().filter(|peer| ranks.binary_search(peer).is_ok());
            for (own, other) in
                peers.map(|peer| (host_of(*rank), host_of(*peer))).filter(|(own, other)| own != other)
            {
                broken.entry(own).or_default().insert(other);
                broken.entry(other).or_default().insert(own);
            }
        }
        let size = |host: usize| ranks.iter().filter(|rank| host_of(**rank) == host).count();
        let worst = broken.iter().max_by_key(|(host, others)| (others.len(), Reverse(size(**host)), **host));
        let Some((&worst, _)) = worst else { return ranks };
        ranks.retain(|rank| host_of(*rank) != worst);
    }
}
