//! Long waits across hosts, and why a peer will never do its part.
//!
//! A control service keeps asking the peers that its rank waits for whom they wait for, and answers such questions with what it
//! has been told. So blame travels back along the waits, over no connection that they do not need.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tutti_base::{Error, ErrorKind};
use tutti_plan::name_ranks;

use super::Awaited;
use super::{Contact, ControlMessage, ControlService, Gone};
use crate::blame::{Blame, PeerState, PeerStatus};
use crate::cluster::Net;

/// The time between two questions to one peer.
pub(super) const LONG_WAIT: Duration = Duration::from_millis(100);
/// A process that has not answered for so long counts as stopped.
pub(super) const SILENCE: Duration = Duration::from_millis(400);
/// How long the reason why a rank has gone may take to follow that news.
const REASON: Duration = Duration::from_millis(100);

/// After an outage too short to be noticed, a retransmission has come within this time.
const RETRANSMISSION: Duration = Duration::from_secs(4);

pub(super) const CHECK_THE_PATH: &str = "check that the hosts and the switches between them have the same MTU, and that no firewall is in the way";

pub(crate) struct Wait {
    pub(super) call: String,
    pub(super) peers: BTreeSet<usize>,
    pub(super) since: Instant,
    pub(super) on_gpu: bool,
    pub(super) is_stuck: bool,
}

/// Where a rank's waits end up.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Answer {
    blame: Option<Blame>,
    /// For the host and the GPU, the same with all ranks that are not stuck there taken for late.
    stuck: [Option<Blame>; 2],
}

struct Inquiry {
    asked: Instant,
    is_open: bool,
    answer: Answer,
}

#[derive(Default)]
pub(super) struct WaitStates {
    /// This rank's, oldest first.
    pub(super) waits: BTreeMap<u64, Wait>,
    pub(super) made: u64,
    inquiries: HashMap<usize, Inquiry>,
    /// Further ranks to ask, only to see whether they answer.
    suspects: BTreeSet<usize>,
}

/// What the peers of rank `me` have last told it.
struct Answers<'a> {
    me: usize,
    wait_states: &'a WaitStates,
    /// If only the waits of stuck ranks count, whether those are on GPUs.
    stuck_on_gpu: Option<bool>,
}

impl PeerStatus for Answers<'_> {
    fn state(&mut self, peer: usize) -> PeerState {
        let answer = self.wait_states.inquiries.get(&peer).map(|inquiry| &inquiry.answer);
        let blame = answer.map(|answer| {
            self.stuck_on_gpu.map_or(&answer.blame, |on_gpu| &answer.stuck[usize::from(on_gpu)])
        });
        match blame.and_then(Option::as_ref) {
            _ if self.wait_states.has_stopped(peer) => PeerState::Stopped,
            Some(theirs) => PeerState::Waiting(theirs.heard_by(self.me)),
            None => PeerState::Running,
        }
    }
}

impl WaitStates {
    pub(super) fn suspect(&mut self, ranks: impl IntoIterator<Item = usize>) {
        self.suspects = ranks.into_iter().collect();
    }

    pub(super) fn has_stopped(&self, rank: usize) -> bool {
        self.inquiries.get(&rank).is_some_and(|inquiry| inquiry.is_open && inquiry.asked.elapsed() > SILENCE)
    }

    fn awaited(&self) -> BTreeSet<usize> {
        let long = self.waits.values().filter(|wait| wait.since.elapsed() > LONG_WAIT / 4);
        long.flat_map(|wait| &wait.peers).copied().collect()
    }

    pub(super) fn blame(&self, me: usize, peers: impl IntoIterator<Item = usize>) -> Blame {
        Blame::of(peers, &mut Answers { me, wait_states: self, stuck_on_gpu: None })
    }

    /// This rank's one wait on the host or on the GPU and its blame, if it is stuck there.
    pub(super) fn stuck(&self, me: usize, on_gpu: bool) -> Option<(&Wait, Blame)> {
        let mut waits = self.waits.values().filter(|wait| wait.on_gpu == on_gpu);
        let wait = waits.next().filter(|wait| wait.is_stuck && waits.next().is_none())?;
        let mut answers = Answers { me, wait_states: self, stuck_on_gpu: Some(on_gpu) };
        Some((wait, Blame::of(wait.peers.iter().copied(), &mut answers)))
    }

    pub(super) fn answer(&self, me: usize) -> Answer {
        let peers = self.awaited();
        let oldest = self.waits.values().next().filter(|_| !peers.is_empty());
        let stuck = |on_gpu| self.stuck(me, on_gpu).map(|(wait, blame)| blame.through(me, wait.call.clone()));
        Answer {
            blame: oldest.map(|wait| self.blame(me, peers).through(me, wait.call.clone())),
            stuck: [false, true].map(stuck),
        }
    }

    /// The words that complete "waits in ...", for this rank's oldest long wait.
    pub(super) fn story(&self, me: usize) -> Option<String> {
        let wait = self.waits.values().find(|wait| !wait.peers.is_empty())?;
        let peers = Vec::from_iter(wait.peers.iter().copied());
        Some(format!(
            "{} for {}",
            wait.call,
            self.blame(me, peers.iter().copied()).explain(&wait.call, &peers).1
        ))
    }

    pub(super) fn hear(&mut self, peer: usize, answer: Answer) {
        self.inquiries.entry(peer).and_modify(|inquiry| (inquiry.is_open, inquiry.answer) = (false, answer));
    }
}

impl ControlService {
    /// No question follows an open one, so a stopped process is not sent more than its kernel takes.
    pub(super) fn ask_around(&mut self, net: &Net) {
        let mut peers = &self.wait_states.awaited() | &self.wait_states.suspects;
        self.wait_states.inquiries.retain(|peer, inquiry| inquiry.is_open || peers.contains(peer));
        peers.remove(&net.me);
        for peer in peers {
            let last = self.wait_states.inquiries.get(&peer);
            if last.is_none_or(|last| !last.is_open && last.asked.elapsed() > LONG_WAIT) {
                let answer = last.map(|last| last.answer.clone()).unwrap_or_default();
                self.wait_states
                    .inquiries
                    .insert(peer, Inquiry { asked: Instant::now(), is_open: true, answer });
                self.tell(net, peer, &ControlMessage::Question);
            }
        }
    }

    /// Only those that do not answer this rank count. Another's word on a peer tells of that one's path to it.
    pub(super) fn doubt_paths_to_silent(&mut self, awaited: &[Awaited]) {
        for Awaited { peer, .. } in awaited {
            if self.wait_states.has_stopped(*peer) {
                self.doubt_path_to(*peer);
            }
        }
    }

    /// The error of a connection whose packets are lost, while those between the two control services get through.
    fn explain_lost_packets(
        &mut self,
        net: &Net,
        Awaited { peer, unacknowledged_for, .. }: &Awaited,
    ) -> Option<Error> {
        let limit = net.settings.host_timeout.max(RETRANSMISSION);
        let is_steady = |contact: &Contact| {
            contact.peer == *peer
                && contact.liveness.as_ref().is_some_and(|liveness| liveness.has_answered_for(limit))
        };
        if *unacknowledged_for <= limit || !self.contacts.iter().any(is_steady) {
            return None;
        }
        self.unreachable.insert(*peer);
        let message = format!(
            "the connection from rank {} to rank {peer}, at {}, has lost all its packets for {limit:?}, though that host answers; {CHECK_THE_PATH}",
            net.me,
            net.address_table.peer_addresses[*peer].address.get().ip()
        );
        Some(Error::new(ErrorKind::System, message).blaming(BTreeSet::from([net.me, *peer])))
    }

    pub(super) fn has_left(&self, rank: usize) -> bool {
        matches!(self.gone.get(&rank), Some((Gone::Left | Gone::Vanished, _)))
    }

    /// Why a wait that any of these peers could end is in vain: one is lost, or all have left.
    fn explain_any(&mut self, net: &Net, awaited: &[Awaited]) -> Option<Error> {
        let errors =
            Vec::from_iter(awaited.iter().map(|one| (self.explain(net, one), self.has_left(one.peer))));
        let all_are_lost = errors.iter().all(|(error, _)| error.is_some());
        errors.into_iter().filter(|(_, has_left)| all_are_lost || !has_left).find_map(|(error, _)| error)
    }

    /// Why an awaited peer will never do its part, if that is known.
    pub(super) fn explain(&mut self, net: &Net, awaited: &Awaited) -> Option<Error> {
        let Awaited { peer, has_connection, trouble, .. } = awaited;
        let broken = trouble.as_ref().filter(|(_, since)| since.elapsed() > 10 * REASON).map(|(why, _)| {
            let message = format!("the connection between rank {} and rank {peer} broke: {why}", net.me);
            Error::new(ErrorKind::System, message).blaming(BTreeSet::from([net.me, *peer]))
        });
        let Some((how, since)) = self.gone.get(peer) else {
            broken.iter().for_each(|_| self.doubt_path_to(*peer));
            return broken.or_else(|| self.explain_lost_packets(net, awaited));
        };
        let (kind, what) = match how {
            // Its call on this rank may still be on its way, too.
            _ if since.elapsed()
                < REASON
                    * if *has_connection || net.control().local_rank(*peer).is_some() { 1 } else { 7 } =>
            {
                return None;
            }
            _ if !has_connection
                && self.arrivals.keys().any(|(caller, _)| caller == peer)
                && since.elapsed() < 15 * REASON =>
            {
                return None;
            }
            // What it sent before may still be on its way.
            Gone::Left | Gone::Died | Gone::Vanished if *has_connection && trouble.is_none() => {
                (since.elapsed() > net.settings.host_timeout)
                    .then_some((ErrorKind::Died, "has gone, and its last data is lost"))?
            }
            Gone::Left => (ErrorKind::Left, "dropped its communicator without making this call"),
            Gone::Died => (ErrorKind::Died, "died: its process has ended"),
            Gone::Vanished => (ErrorKind::Died, "died, or dropped its communicator: it takes no connections"),
            Gone::Elsewhere => {
                (ErrorKind::Died, "died, or has gone on in another communicator: its port is that one's")
            }
            Gone::CutOff => {
                let (ranks, ip): (Vec<_>, _) = (
                    net.topology.beside(*peer).to_vec(),
                    net.address_table.peer_addresses[*peer].address.get().ip(),
                );
                let message = format!(
                    "the host of {}, at {ip}, is dead or cut off; TUTTI_HOST_TIMEOUT sets how long it may be silent",
                    name_ranks(&ranks)
                );
                return Some(Error::new(ErrorKind::Died, message).blaming(ranks));
            }
        };
        Some(Error::new(kind, format!("rank {peer} {what}")).blaming([*peer]))
    }
}

impl Net {
    /// Why a wait that any of these peers could end is in vain, if that is known. From now on it will become known.
    pub fn explain_loss(&self, awaited: &[Awaited]) -> Option<Error> {
        let mut service = self.service();
        let contacts = service.contacts.len();
        awaited.iter().for_each(|one| service.contact(self, one.peer));
        if service.contacts.len() != contacts {
            self.waker.ring();
        }
        service.explain_any(self, awaited)
    }
}
