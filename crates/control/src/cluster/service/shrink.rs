//! Runs the protocol of [`crate::cluster::membership`] over the control service's connections.

use std::time::Duration;

use tutti_base::Result;
use tutti_base::wait::{Backoff, Deadline};

use super::{ControlMessage, ControlService};
use crate::cluster::membership::{Attempt, JoinRequest, Message, Survivor, View};
use crate::cluster::{AddressTable, Net, PeerAddress};
use crate::shrink::{Rivals, warn_of_absent};

/// How long a shrink lasts before a rank asks whether the others of its host are stopped.
const QUICK_SHRINK: Duration = Duration::from_millis(100);

/// What survivors have agreed on.
pub struct Agreement {
    pub members: Vec<usize>,
    pub address_table: AddressTable,
    pub rivals: Rivals,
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
        let mut survivor = self.with_service(|service| service.begin_attempt(self, unwanted, timeout))?;
        let (mut clock, mut backoff) = (Deadline::start(), Backoff::without_polling());
        loop {
            let (control, local_rank) = self.place();
            control.heed_interrupt(local_rank);
            let outcome = self.with_service(|service| {
                let now = clock.waited();
                // Only for so long, or a path that comes and goes could keep the attempt from ending.
                if now < timeout {
                    service.probe_lost_hosts(self);
                }
                let view = service.view(self, peer_address, now);
                let outcome = control
                    .check_shrink_goes_on(local_rank, aborts)
                    .and_then(|()| survivor.advance(&mut service.membership, &view))
                    .transpose();
                if let Some(outcome) = &outcome {
                    if !survivor.left_out().is_empty() && !view.has_failed {
                        let waited = Duration::from_millis(now.as_millis() as u64).min(timeout);
                        control.go_on_without(survivor.left_out().to_vec(), waited);
                    }
                    survivor.end(&mut service.membership, outcome.as_ref().err());
                    service.wait_states.suspect([]);
                }
                service.send_membership_messages(self);
                outcome
            });
            if let Some(decision) = outcome.transpose()? {
                let address_table = AddressTable::new(&self.address_table.secret, decision.addresses);
                return Ok(Agreement { members: decision.members, address_table, rivals: decision.rivals });
            }
            let awaited = survivor.awaited(clock.waited());
            if !awaited.is_empty() {
                warn_of_absent(&clock.due(timeout), awaited);
            }
            backoff.pause();
        }
    }
}

impl ControlService {
    fn begin_attempt<'a>(
        &mut self,
        net: &'a Net,
        unwanted: &[usize],
        timeout: Duration,
    ) -> Result<Survivor<'a>> {
        let counted = self.membership.counted(net.me, net.size(), unwanted)?;
        // The network may have come back since, and the other ranks may take a while to try again.
        if self.membership.refusals > 0 {
            counted.iter().for_each(|rank| self.reconsider(net, *rank));
        }
        let suspects = net.control().suspects().into_iter().collect();
        let rivals = self.unconfirmed.rivals;
        let attempt = Attempt { me: net.me, topology: &net.topology, counted, suspects, timeout, rivals };
        Ok(Survivor::new(attempt, &mut self.membership))
    }

    fn view(&mut self, net: &Net, peer_address: PeerAddress, now: Duration) -> View {
        let beside = net.topology.beside(net.me).iter().copied();
        if now > QUICK_SHRINK {
            self.wait_states.suspect(beside.clone().filter(|rank| !self.gone.contains_key(rank)));
        }
        let ended = self.gone.keys().copied().filter(|rank| self.has_ended(*rank));
        let (ended_without_notice, ended) = ended.partition(|rank| self.may_have_gone_on(net, *rank));
        let request = JoinRequest {
            peer_address,
            ended,
            ended_without_notice,
            suspects_network: self.suspects_network(net),
            stopped: beside.filter(|rank| self.wait_states.has_stopped(*rank)).collect(),
            unreachable: self.unreachable.clone(),
        };
        View {
            now,
            gone: self.gone.keys().copied().collect(),
            request,
            has_failed: net.control().has_failed(),
        }
    }

    /// Whether a closed port could be the network's doing, and not a rank's end.
    pub(super) fn suspects_network(&mut self, net: &Net) -> bool {
        self.idle_connections.probe(net);
        self.idle_connections.has_sign_of_firewall()
            || !self.once_cut_off.is_empty()
            || self.idle_connections.was_refused && !self.unconfirmed.rules_out_firewall()
    }

    pub(super) fn hear_membership_message(&mut self, net: &Net, peer: usize, message: Message) {
        if message.is_from_shrink() {
            self.reconsider(net, peer);
        }
        self.membership.hear(net.me, peer, message);
        self.send_membership_messages(net);
    }

    fn send_membership_messages(&mut self, net: &Net) {
        for (peer, message) in std::mem::take(&mut self.membership.outbox) {
            self.tell(net, peer, &ControlMessage::Membership(message));
        }
    }
}
