//! One rank's attempt at a shrink across hosts, as the coordinator or as any other. `membership.rs` has the protocol.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use tutti_base::os::process::random;
use tutti_base::wait::Backoff;
use tutti_base::wait::Deadline;
use tutti_base::{ErrorKind, Result};

use super::ControlService;
use super::membership::{Decision, JoinRequest, MembershipMessage, NoQuorum};
use crate::cluster::{AddressList, AddressTable, Net, PeerAddress};
use crate::shrink::{LAST_CHANCE, Rivals, is_out_of_time, left_out, no_quorum};

/// How much longer than its coordinator a rank waits, and how long a coordinator waits that has taken over from a silent one.
const MARGIN: Duration = Duration::from_secs(2);
/// How long a coordinator without a quorum waits to hear that absent ranks are stopped, or have ended.
const INQUIRY: Duration = Duration::from_millis(1200);

/// What survivors have agreed on.
pub struct Agreement {
    pub members: Vec<usize>,
    pub address_table: AddressTable,
    pub rivals: Rivals,
}

struct Survivor<'a> {
    net: &'a Net,
    peer_address: PeerAddress,
    /// The ranks that count for a quorum, unless they have ended or are stopped.
    counted: Vec<usize>,
    /// Those that it has not passed over as coordinators, ascending.
    candidates: Vec<usize>,
    /// Those of them that have not gone. The first is the coordinator.
    eligible: Vec<usize>,
    /// Those that a timeout has named.
    suspects: Vec<usize>,
    coordinator: Option<usize>,
    /// What the coordinator was last told.
    join_request: Option<JoinRequest>,
    began: Instant,
    deadline: Deadline,
    timeout: Duration,
    /// Those that have been told of its presence lately, and since when.
    told: (BTreeSet<usize>, Instant),
    /// Since when it has been a coordinator with nobody to wait for, and no quorum.
    in_doubt: Option<Instant>,
}

impl Net {
    /// Agrees with the others on the members of a new communicator, in which this rank has `peer_address`. `aborts` is its
    /// count of them when its call began.
    pub fn agree_on_survivors(
        &self,
        peer_address: PeerAddress,
        unwanted: &[usize],
        timeout: Duration,
        aborts: u32,
    ) -> Result<Agreement> {
        let last = self.service().membership.settled.clone().filter(|last| last.is_final);
        let mut eligible = last.map_or_else(|| (0..self.size()).collect(), |last| last.members);
        let unwanted = BTreeSet::from_iter(unwanted);
        eligible.retain(|rank| !unwanted.contains(rank));
        if !eligible.contains(&self.me) {
            return Err(left_out(self.me, &eligible));
        }
        let mut survivor = Survivor {
            net: self,
            peer_address,
            counted: eligible.clone(),
            candidates: eligible.clone(),
            eligible,
            suspects: self.control().suspects(),
            coordinator: None,
            join_request: None,
            began: Instant::now(),
            deadline: Deadline::start(),
            timeout,
            told: (BTreeSet::new(), Instant::now()),
            in_doubt: None,
        };
        self.with_service(|service| {
            service.membership.present.clear();
            // The network may have come back since.
            if std::mem::take(&mut service.membership.had_no_quorum) {
                survivor.eligible.iter().for_each(|rank| service.reconsider(self, *rank));
            }
        });
        let mut backoff = Backoff::without_polling();
        let outcome = loop {
            let (control, local_rank) = self.place();
            control.heed_interrupt(local_rank);
            let advanced = control
                .check_shrink_goes_on(local_rank, aborts)
                .and_then(|()| self.with_service(|service| survivor.advance(service)));
            match advanced.transpose() {
                Some(outcome) => break outcome,
                None => backoff.pause(),
            }
        };
        self.with_service(|service| {
            service.wait_states.suspect([]);
            service.membership.had_no_quorum =
                outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NoQuorum);
            let told = if survivor.is_coordinator() {
                survivor.eligible
            } else {
                Vec::from_iter(survivor.coordinator)
            };
            outcome.inspect_err(|_| service.propose(self, told, MembershipMessage::Withdrawal))
        })
    }
}

impl Survivor<'_> {
    fn is_coordinator(&self) -> bool {
        self.coordinator == Some(self.net.me)
    }

    fn advance(&mut self, service: &mut ControlService) -> Result<Option<Agreement>> {
        if let Some(agreement) = self.take_decision(service)? {
            return Ok(Some(agreement));
        }
        let net = self.net;
        let coordinator = self.follow_coordinator(service);
        if self.told.1.elapsed() > MARGIN / 4 {
            self.told = (BTreeSet::new(), Instant::now());
        }
        let untold: Vec<_> = service
            .membership
            .join_requests
            .keys()
            .copied()
            .filter(|rank| self.told.0.insert(*rank))
            .collect();
        service.propose(net, untold, MembershipMessage::Presence);
        if self.is_coordinator() {
            return self.preside(service).map(|()| None);
        }
        if service.membership.present.remove(&coordinator) {
            self.deadline = Deadline::start();
            self.suspects.retain(|rank| *rank != coordinator);
        }
        if self.suspects.contains(&coordinator) && self.deadline.waited() > LAST_CHANCE {
            self.candidates.remove(0);
        } else if is_out_of_time(&mut self.deadline, self.timeout + MARGIN, &[coordinator]) {
            self.candidates.remove(0);
            self.timeout = self.timeout.min(MARGIN);
        }
        Ok(None)
    }

    /// Ends the attempt if a decision has come.
    fn take_decision(&mut self, service: &mut ControlService) -> Result<Option<Agreement>> {
        let (net, membership) = (self.net, &mut service.membership);
        if let Some(last) = membership.settled.as_ref().filter(|last| !last.has(net.me)) {
            return Err(left_out(net.me, &last.members));
        }
        if membership.went_on.iter().any(|rank| self.counted.binary_search(rank).is_ok()) {
            return Err(left_out(net.me, &membership.went_on));
        }
        let refusal = self.coordinator.and_then(|coordinator| membership.refused.remove(&coordinator));
        if let Some(refusal) = refusal.filter(|refusal| refusal.peer_address == self.peer_address) {
            return Err(no_quorum(&refusal.members, &refusal.absent));
        }
        // A coordinator may have left just after it sent its decision.
        let offered = membership
            .offered
            .iter()
            .filter(|(peer, _)| self.is_coordinator() || self.coordinator == Some(**peer));
        let mut offered = membership.missed.iter().chain(offered.map(|(_, decision)| decision));
        let Some((address_table, decision)) =
            offered.find_map(|decision| Some((decision.read(net, &self.peer_address)?, decision.clone())))
        else {
            // It was for an attempt that this rank gave up, and the others have gone on.
            let others = membership
                .missed
                .iter()
                .flat_map(|missed| &missed.members)
                .copied()
                .filter(|rank| *rank != net.me);
            return membership
                .missed
                .as_ref()
                .map_or(Ok(None), |_| Err(left_out(net.me, &Vec::from_iter(others))));
        };
        let requesters =
            membership.join_requests.keys().copied().filter(|rank| decision.is_final || decision.has(*rank));
        let requesters = Vec::from_iter(requesters);
        membership.taken.extend(decision.salt());
        membership.missed = None;
        membership
            .join_requests
            .retain(|_, join_request| !address_table.peer_addresses.contains(&join_request.peer_address));
        membership.settled = Some(decision.clone());
        membership.summoned_by.clear();
        let told: Vec<_> = match self.is_coordinator() {
            true if decision.is_final => (0..net.size()).collect(),
            true => decision.members.clone(),
            // The next coordinators must hear of it even if this rank leaves at once, and so must a stopped rank that it vouched for.
            false => {
                let left_out = net
                    .topology
                    .beside(net.me)
                    .iter()
                    .copied()
                    .filter(|rank| decision.is_final && !decision.has(*rank));
                decision.members.iter().copied().take(3).chain(left_out).chain(requesters).collect()
            }
        };
        service.propose(net, told, MembershipMessage::Decision(decision.clone()));
        Ok(Some(Agreement { members: decision.members, address_table, rivals: decision.rivals }))
    }

    /// Finds the present coordinator, and tells it what this rank knows.
    fn follow_coordinator(&mut self, service: &mut ControlService) -> usize {
        let net = self.net;
        self.eligible =
            self.candidates.iter().copied().filter(|rank| !service.gone.contains_key(rank)).collect();
        let is_ahead = |rank: &&usize| **rank < net.me && self.eligible.contains(rank);
        let coordinator =
            service.membership.summoned_by.iter().rfind(is_ahead).copied().unwrap_or(self.eligible[0]);
        [&mut self.candidates, &mut self.eligible]
            .into_iter()
            .for_each(|ranks| ranks.retain(|rank| *rank >= coordinator));
        if self.coordinator != Some(coordinator) {
            (self.deadline, self.join_request) = (Deadline::start(), None);
            service.propose(net, self.coordinator.replace(coordinator), MembershipMessage::Withdrawal);
            service.propose(
                net,
                if coordinator == net.me { self.eligible.clone() } else { Vec::new() },
                MembershipMessage::Summons,
            );
            // The next coordinators may be cut off too, which should not take a timeout for each to find.
            let lost = self.counted.partition_point(|rank| *rank < coordinator);
            self.eligible
                .iter()
                .take(16 * lost)
                .filter(|rank| **rank < net.me)
                .for_each(|rank| service.contact(net, *rank));
        }
        if self.began.elapsed() > LAST_CHANCE {
            service.wait_states.suspect(
                net.topology.beside(net.me).iter().copied().filter(|rank| !service.gone.contains_key(rank)),
            );
        }
        let join_request = JoinRequest {
            peer_address: self.peer_address,
            ended: service.gone.keys().copied().filter(|rank| service.has_ended(*rank)).collect(),
            stopped: net
                .topology
                .beside(net.me)
                .iter()
                .copied()
                .filter(|rank| service.wait_states.has_stopped(*rank))
                .collect(),
            unreachable: service.unreachable.clone(),
        };
        if self.is_coordinator() {
            service.membership.join_requests.insert(net.me, join_request);
        } else if self.join_request.replace(join_request.clone()).is_none_or(|last| last != join_request) {
            service.propose(net, [coordinator], MembershipMessage::JoinRequest(join_request));
        }
        coordinator
    }

    /// Decides, once there is nobody to wait for.
    fn preside(&mut self, service: &mut ControlService) -> Result<()> {
        let net = self.net;
        let join_requests = &service.membership.join_requests;
        let has_time = self.deadline.waited() < LAST_CHANCE;
        let known = |ranks: fn(&JoinRequest) -> &BTreeSet<usize>, of: &[usize]| -> BTreeSet<usize> {
            of.iter().flat_map(|rank| ranks(&join_requests[rank])).copied().collect()
        };
        let (asking, mut awaited): (Vec<_>, Vec<_>) =
            self.eligible.iter().partition(|rank| join_requests.contains_key(rank));
        let ended = known(|join_request| &join_request.ended, &asking);
        awaited.retain(|rank| !ended.contains(rank) && (has_time || !self.suspects.contains(rank)));
        if !awaited.is_empty() && !is_out_of_time(&mut self.deadline, self.timeout, &awaited) {
            return Ok(());
        }

        let members = connected(net, asking.clone(), join_requests);
        let stopped = known(|join_request| &join_request.stopped, &members);
        let left_out: Vec<_> = self
            .counted
            .iter()
            .copied()
            .filter(|rank| members.binary_search(rank).is_err() && !ended.contains(rank))
            .collect();
        let absent: Vec<_> = left_out.iter().copied().filter(|rank| !stopped.contains(rank)).collect();
        let rivals = Rivals::of(&members, &absent).and(service.unconfirmed.rivals);
        if !absent.is_empty() && rivals.outnumber(members.len()) {
            if self.in_doubt.get_or_insert_with(Instant::now).elapsed() > INQUIRY {
                for rank in asking {
                    let Some(JoinRequest { peer_address, .. }) =
                        service.membership.join_requests.remove(&rank)
                    else {
                        continue;
                    };
                    service.propose(
                        net,
                        [rank],
                        MembershipMessage::NoQuorum(NoQuorum {
                            peer_address,
                            members: members.clone(),
                            absent: absent.clone(),
                        }),
                    );
                }
                return Err(no_quorum(&members, &absent));
            }
            return Ok(());
        }
        if !left_out.is_empty() && !net.control().has_failed() {
            net.control().go_on_without(left_out, self.timeout);
        }
        let peer_addresses = members.iter().map(|rank| join_requests[rank].peer_address).collect();
        let addresses = Some(AddressList { salt: random()?, peer_addresses });
        let decision = Decision { members, addresses, is_final: net.control().has_failed(), rivals };
        if !decision.has(net.me) {
            service.membership.settled = Some(decision.clone());
            service.propose(net, 0..net.size(), MembershipMessage::Decision(decision.clone()));
        }
        service.membership.offered.insert(net.me, decision);
        Ok(())
    }
}

/// Leaves hosts out until all that are left reach each other. Otherwise the new communicator would fail as the last did.
fn connected(net: &Net, mut ranks: Vec<usize>, join_requests: &BTreeMap<usize, JoinRequest>) -> Vec<usize> {
    let host_of = |rank: usize| net.topology.host_of(rank);
    loop {
        let mut broken = BTreeMap::<usize, BTreeSet<usize>>::new();
        for rank in &ranks {
            let peers =
                join_requests[rank].unreachable.iter().filter(|peer| ranks.binary_search(peer).is_ok());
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
