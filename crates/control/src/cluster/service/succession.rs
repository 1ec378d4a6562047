//! What a communicator across hosts takes over from the one that has shrunk to it.

use std::collections::BTreeSet;
use std::sync::Arc;

use tutti_base::monitor::Task;
use tutti_base::sync::lock;

use crate::cluster::Net;
use crate::shrink::Rivals;

/// Kept until a collective has shown that all members took the shrink's decision.
#[derive(Default)]
pub(super) struct Unconfirmed {
    pub(super) rivals: Rivals,
    /// They tell the decision to members that have missed it.
    services: Vec<Arc<Task>>,
    /// The communicator that has shrunk, and each member's rank in it.
    predecessor: Option<(Arc<Net>, Vec<usize>)>,
}

impl Unconfirmed {
    /// Whether a member whose listeners are closed has really ended. It also closes them if it takes another decision, or
    /// gives its attempt up. Then it still answers in the communicator that has shrunk.
    ///
    /// This locks an older control service under a newer one's lock, and nothing does the reverse.
    pub(super) fn rules_out_another_job(&self, member: usize) -> bool {
        let Some((net, members)) = &self.predecessor else { return true };
        let rank = members[member];
        net.with_service(|service| {
            service.probe_lost_hosts(net);
            service.contact(net, rank);
            service.has_ended(rank) && !service.membership.has_gone_elsewhere(rank)
        })
    }

    /// Whether the communicator that has shrunk, which has watched the members for longer, has no sign of one.
    pub(super) fn rules_out_firewall(&self) -> bool {
        let is_sure = |net: &Net| !net.with_service(|service| service.suspects_network(net));
        self.predecessor.as_ref().is_some_and(|(net, _)| is_sure(net))
    }
}

impl Net {
    /// Hands over to the communicator of these `members`.
    ///
    /// Returns the control service, if that must answer for good because ranks were left out that may come back. They would otherwise
    /// take a closed listener for a death, and go on as a second job.
    pub fn hand_over(
        self: &Arc<Self>,
        successor: Option<&Self>,
        members: &[usize],
        rivals: Rivals,
    ) -> Option<Arc<Task>> {
        let task = lock(&self.task).clone();
        self.go_on_with(members);
        let service = self.service();
        let services = service.unconfirmed.services.iter().chain(&task).cloned().collect();
        let doubted = if members.len() == self.size() {
            &service.doubted | &service.doubted_before
        } else {
            BTreeSet::new()
        };
        let is_needed =
            (0..self.size()).any(|rank| members.binary_search(&rank).is_err() && !service.has_ended(rank));
        drop(service);
        if let Some(mut service) = successor.map(Self::service) {
            let predecessor = Some((self.clone(), members.to_vec()));
            service.unconfirmed = Unconfirmed { rivals, services, predecessor };
            service.doubted_before = doubted;
        }
        if is_needed { task } else { None }
    }

    /// Tells the ranks that watch this one and are left out, also in the communicators that this one still relies on.
    fn go_on_with(&self, members: &[usize]) {
        let mut service = self.service();
        service.idle_connections.go_on_with(members);
        if let Some((net, ranks)) = &service.unconfirmed.predecessor {
            net.go_on_with(&Vec::from_iter(members.iter().map(|member| ranks[*member])));
        }
    }

    /// Follows the first collective.
    pub fn confirm_members(&self) {
        let unconfirmed = std::mem::take(&mut self.service().unconfirmed);
        drop(unconfirmed);
    }
}
