//! Long waits across hosts, and why a peer will never do its part.
//!
//! A control service keeps asking the peers that its rank waits for whom they wait for, and answers such questions with what it
//! has been told. So blame travels back along the waits, over no connection that they do not need.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::deadlock::{self, STUCK_AFTER, SURE_AFTER};
use serde::{Deserialize, Serialize};
use tutti_base::error::Numbered;
use tutti_base::log::log;
use tutti_base::os::threads;
use tutti_base::wait::{Deadline, Due};
use tutti_base::{Error, ErrorKind, Result};
use tutti_plan::{Call, name_ranks};

use super::{Contact, ControlMessage, ControlService, Gone};
use crate::blame::{self, Blame, PeerState, PeerStatus};
use crate::cluster::Net;

/// The time between two questions to one peer.
const LONG_WAIT: Duration = Duration::from_millis(100);
/// A process that has not answered for so long counts as stopped.
const SILENCE: Duration = Duration::from_millis(400);
/// How long the reason why a rank has gone may take to follow that news.
const REASON: Duration = Duration::from_millis(100);

/// After an outage too short to be noticed, a retransmission has come within this time.
const RETRANSMISSION: Duration = Duration::from_secs(4);

const CHECK_THE_PATH: &str = "check that the hosts and the switches between them have the same MTU, and that no firewall is in the way";

pub(crate) struct Wait {
    call: String,
    peers: BTreeSet<usize>,
    since: Instant,
    on_gpu: bool,
    is_stuck: bool,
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
    waits: BTreeMap<u64, Wait>,
    made: u64,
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

    fn blame(&self, me: usize, peers: impl IntoIterator<Item = usize>) -> Blame {
        Blame::of(peers, &mut Answers { me, wait_states: self, stuck_on_gpu: None })
    }

    /// This rank's one wait on the host or on the GPU and its blame, if it is stuck there.
    fn stuck(&self, me: usize, on_gpu: bool) -> Option<(&Wait, Blame)> {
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
    fn doubt_paths_to_silent(&mut self, awaited: &[Awaited]) {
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

    fn has_left(&self, rank: usize) -> bool {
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
    fn explain(&mut self, net: &Net, awaited: &Awaited) -> Option<Error> {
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

/// A peer that a wait cannot end without.
pub struct Awaited {
    pub peer: usize,
    pub has_connection: bool,
    /// Why its connection has ended, and when.
    pub trouble: Option<(String, Instant)>,
    /// For how long the network has lost all that its connection has sent.
    pub unacknowledged_for: Duration,
}

impl Awaited {
    /// For a waiter that finds out in shared memory whether the peer has gone.
    pub fn on_this_host(peer: usize) -> Self {
        Self { has_connection: true, ..Self::without_connection(peer) }
    }

    pub fn without_connection(peer: usize) -> Self {
        Self { peer, has_connection: false, trouble: None, unacknowledged_for: Duration::ZERO }
    }
}

/// One long wait, which is posted until it is dropped.
pub struct WaitState<N> {
    net: Arc<Net>,
    name: N,
    /// A call on a heap has none.
    call: Option<Call>,
    /// Since when it has seemed that only a rank which has left could end it.
    stranded: Option<Instant>,
    key: u64,
    deadline: Deadline,
    /// Since the wait last moved, since its rank's threads were last looked at, and since it has seemed to be in a deadlock.
    still: Instant,
    looked: Instant,
    deadlock: Option<Instant>,
}

impl<N: Numbered + Copy> WaitState<N> {
    pub fn new(net: &Arc<Net>, name: N, call: Option<Call>) -> Self {
        let wait_states = &mut net.service().wait_states;
        wait_states.made += 1;
        let title = blame::title(name, call);
        let now = Instant::now();
        let wait = Wait {
            call: title,
            peers: BTreeSet::new(),
            since: now,
            on_gpu: name.is_on_gpu(),
            is_stuck: false,
        };
        wait_states.waits.insert(wait_states.made, wait);
        let (key, deadline) = (wait_states.made, Deadline::start());
        Self {
            net: net.clone(),
            name,
            call,
            stranded: None,
            key,
            deadline,
            still: now,
            looked: now,
            deadlock: None,
        }
    }

    /// Says that the wait does not stand still.
    pub fn note_progress(&mut self) {
        if std::mem::replace(&mut self.still, Instant::now()).elapsed() > STUCK_AFTER {
            self.net.service().wait_states.waits.entry(self.key).and_modify(|wait| wait.is_stuck = false);
        }
    }

    /// Notes whether its rank is stuck, and fails the communicator if a transfer is in a deadlock.
    fn look_for_deadlock(&mut self, awaited: &[Awaited]) -> Result<()> {
        let (net, on_gpu) = (&self.net.clone(), self.name.is_on_gpu());
        if self.still.elapsed() < STUCK_AFTER || self.looked.elapsed() < 2 * LONG_WAIT {
            return Ok(());
        }
        self.looked = Instant::now();
        // A wait on a heap has no call, and data that the network loses is another fault.
        let is_stuck = (self.call.is_some() || self.name.is_transfer())
            && awaited.iter().all(|one| one.unacknowledged_for.is_zero() && one.trouble.is_none())
            && (on_gpu || net.control().callers.is_alone(threads::current(), net.place().1));
        let wait_states = &mut net.service().wait_states;
        wait_states.waits.entry(self.key).and_modify(|wait| wait.is_stuck = is_stuck);
        let found = wait_states
            .stuck(net.me, on_gpu)
            .filter(|(_, blame)| self.name.is_transfer() && blame.late.is_empty());
        self.deadlock = found.as_ref().map(|_| self.deadlock.unwrap_or(self.looked));
        match found.filter(|_| self.deadlock.is_some_and(|since| since.elapsed() >= SURE_AFTER)) {
            Some((wait, blame)) => {
                let peers = Vec::from_iter(wait.peers.iter().copied());
                Err(net.fail_from(
                    deadlock::error(net.me, (&wait.call, self.call), &peers, &blame).in_call(self.name),
                    0,
                ))
            }
            None => Ok(()),
        }
    }

    /// [`Self::keep`] for a wait that any of these peers could end. [`Net::explain_loss`] judges those that have left.
    pub fn keep_for_any(&mut self, mut awaited: Vec<Awaited>) -> Result<()> {
        let service = self.net.service();
        if !awaited.iter().all(|one| service.has_left(one.peer)) {
            awaited.retain(|one| !service.has_left(one.peer));
        }
        drop(service);
        self.time(&awaited, false)
    }

    /// [`Self::keep`] for a wait that any rank could end. One that has left is to blame only once all the rest wait too.
    pub fn keep_for_anybody(&mut self) -> Result<()> {
        let (net, service) = (&self.net, self.net.service());
        let has_left = |rank: &usize| service.has_left(*rank);
        let (left, mut peers): (Vec<_>, Vec<_>) =
            (0..net.size()).filter(|rank| *rank != net.me).partition(has_left);
        let is_stranded =
            !left.is_empty() && service.wait_states.blame(net.me, peers.iter().copied()).late.is_empty();
        drop(service);
        self.stranded = is_stranded.then(|| self.stranded.unwrap_or_else(Instant::now));
        if self.stranded.is_some_and(|since| since.elapsed() > SILENCE) {
            peers.extend(left);
        }
        self.keep(&peers.into_iter().map(Awaited::without_connection).collect::<Vec<_>>())
    }

    /// Comes before each sleep, and fails the communicator if the wait is in vain.
    pub fn keep(&mut self, awaited: &[Awaited]) -> Result<()> {
        self.time(awaited, true)
    }

    fn time(&mut self, awaited: &[Awaited], needs_all: bool) -> Result<()> {
        let net = &self.net.clone();
        let (control, local_rank) = net.place();
        control.heed_interrupt(local_rank);
        if let Err(cause) = control.check_call(self.name) {
            if cause.kind() == ErrorKind::Timeout {
                // Another rank's clock was only a little ahead.
                net.service().doubt_paths_to_silent(awaited);
            }
            return Err(cause);
        }
        self.look_for_deadlock(awaited)?;
        let mut service = net.service();
        let peers = BTreeSet::from_iter(awaited.iter().map(|one| one.peer));
        if let Some(error) = awaited.iter().filter(|_| needs_all).find_map(|one| service.explain(net, one)) {
            return Err(net.fail_in(error.in_call(self.name), self.name));
        }
        let Some(wait) = service.wait_states.waits.get_mut(&self.key) else { return Ok(()) };
        wait.peers.clone_from(&peers);
        let timeout = control.statuses()[local_rank].timeout();
        let (due, title) = match self.deadline.due(timeout) {
            Due::Nothing => return Ok(()),
            due => (due, wait.call.clone()),
        };
        let blame = service.wait_states.blame(net.me, peers.iter().copied());
        match due {
            Due::Timeout if blame.late.is_empty() => {
                peers.iter().for_each(|peer| service.doubt_path_to(*peer))
            }
            Due::Timeout => service.doubt_paths_to_silent(awaited),
            _ => {}
        }
        drop(service);
        let peers = Vec::from_iter(peers);
        let (ranks, mut story) = blame.explain(&title, &peers);
        // No collective deadlocks by itself.
        if blame.stays_within(&title) && self.call.is_some_and(|call| !call.collective.is_transfer()) {
            story = format!(
                "{}, which waits in the same call, so a connection loses its data; {CHECK_THE_PATH}",
                name_ranks(&peers)
            );
        }
        if let Due::Warning(waited) = due {
            log!(WARN, "{}", blame::warning(&title, waited, &story));
            return Ok(());
        }
        Err(net.fail_from(
            blame::timed_out(self.call, &control.statuses()[local_rank], &story)
                .blaming(ranks)
                .in_call(self.name),
            0,
        ))
    }
}

impl<N> Drop for WaitState<N> {
    fn drop(&mut self) {
        self.net.service().wait_states.waits.remove(&self.key);
    }
}
