//! What survivors tell each other.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::cluster::{AddressList, PeerAddress};
use crate::shrink::Rivals;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Message {
    Status(Status),
    /// Its sender is still in a shrink.
    Heartbeat,
    Decision(Decision),
    NoQuorum(NoQuorum),
    /// Its sender has taken this decision, and is about to leave.
    WentOn(Decision),
}

/// Where a rank stands with one peer. Only the latest counts, so it may come twice, or out of order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Status {
    pub(super) role: Role,
    /// Counts the changes of that role.
    pub(super) version: u64,
    /// The version of the peer's own status that its sender has acted on.
    pub(super) acknowledges: u64,
}

/// What a rank is to one peer.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    #[default]
    None,
    Coordinator,
    Follower(JoinRequest),
    /// So many attempts in a row have ended without a quorum, and it has not called again.
    Refused(u32),
}

/// A rank's peer address in the new communicator, and what it knows of the others.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct JoinRequest {
    pub(crate) peer_address: PeerAddress,
    pub(crate) ended: BTreeSet<usize>,
    /// Those that seem to have ended too, but whose `WentOn` it would have missed, had they sent one.
    pub(crate) ended_without_notice: BTreeSet<usize>,
    /// Whether it has ever found a host cut off, or has a sign of a firewall.
    pub(crate) suspects_network: bool,
    /// Those of its own host that do not answer.
    pub(crate) stopped: BTreeSet<usize>,
    /// Those that it cannot get data to.
    pub(crate) unreachable: BTreeSet<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Decision {
    pub(crate) members: Vec<usize>,
    /// Each attempt has a new peer address, so these also show which attempts it is for.
    pub(crate) addresses: AddressList,
    /// Whether the communicator has failed, perhaps by this decision. Then those left out stay out, or they could go on as a second job.
    pub(super) is_final: bool,
    pub(crate) rivals: Rivals,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NoQuorum {
    /// That of the attempt that it answers.
    pub(super) peer_address: PeerAddress,
    pub(super) members: Vec<usize>,
    pub(super) absent: Vec<usize>,
}

impl Message {
    /// Whether it shows that its sender is in a shrink.
    pub(crate) fn is_from_shrink(&self) -> bool {
        match self {
            Self::Status(status) => status.role.is_in_shrink(),
            _ => matches!(self, Self::Heartbeat),
        }
    }
}

impl Role {
    pub(super) fn is_in_shrink(&self) -> bool {
        matches!(self, Self::Coordinator | Self::Follower(_))
    }
}

impl Decision {
    pub(super) fn has(&self, rank: usize) -> bool {
        self.members.binary_search(&rank).is_ok()
    }

    pub(super) fn is_for(&self, attempt: &PeerAddress) -> bool {
        self.addresses.peer_addresses.contains(attempt)
    }

    pub(super) fn excludes_for_good(&self, rank: usize) -> bool {
        self.is_final && !self.has(rank)
    }
}
