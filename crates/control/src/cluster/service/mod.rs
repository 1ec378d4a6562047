//! The monitor's task for a rank across hosts: it answers the rank's listeners, and trades news with other control services.
//!
//! A connection between two control services also tells of its other end. The kernel closes it when that process ends, and its
//! [`Liveness`] tells when that host falls silent. A process that is only stopped leaves it open, and answers nothing.

mod accept_queue;
mod membership;
mod mismatch;
mod posted_waits;
mod succession;
mod survivor;
mod waiter;
mod waits;

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, MutexGuard, Weak};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tutti_base::codec::{decode, encode};
use tutti_base::monitor::{TICK, Task};
use tutti_base::os::poll::PollSet;
use tutti_base::sync::lock;
use tutti_base::wait::Backoff;
use tutti_base::{Error, Result};
use tutti_plan::hosts::InterNodeSchedule;

use super::tcp::TcpSocket;
use super::{Listeners, Liveness, Net, Purpose, Stream};
use accept_queue::AcceptQueue;
use membership::{Membership, MembershipMessage};
use mismatch::{MismatchCollector, MismatchMessage};
use posted_waits::PostedWaits;
use succession::Unconfirmed;
use waits::{Answer, WaitStates};

pub use survivor::Agreement;
pub use waiter::{Awaited, WaitState};

/// How long a rank whose connection has ended has to answer at its listeners, and so show that it lives.
const SECOND_OPINION: Duration = Duration::from_millis(500);
/// How long a rank that leaves tries to say so.
const FAREWELL: Duration = Duration::from_millis(300);
/// A failure is passed on from rank to rank. In case some cannot, its finder tells this many itself.
const FIRST_TOLD: usize = 128;

#[derive(Clone, Serialize, Deserialize)]
enum ControlMessage {
    /// The communicator has failed, from this collective on.
    Failed(u64, #[serde(with = "tutti_base::error::encoded")] Error),
    Left,
    /// Asks whom a rank waits for.
    Question,
    Answer(Answer),
    Mismatch(MismatchMessage),
    Membership(MembershipMessage),
}

/// How a rank has gone.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Gone {
    Left,
    Died,
    /// It had left or died before it was first called on.
    Vanished,
    CutOff,
    /// Its listeners are those of another communicator.
    Elsewhere,
}

/// A transport that may have data left to send after its calls have returned.
pub trait IdleProgress: Send + Sync {
    /// Makes progress, unless a call has since the last time.
    fn progress_if_idle(&self);
}

struct Contact {
    peer: usize,
    socket: TcpSocket,
    /// None once its host has been given up. It stays open, since its end would pass for this rank's death.
    liveness: Option<Liveness>,
}

/// What a control service knows. Its rank's other threads use it too, and none sleeps with it locked.
#[derive(Default)]
pub(super) struct ControlService {
    /// There are two for a peer if both called at once.
    contacts: Vec<Contact>,
    to_self: Vec<ControlMessage>,
    gone: HashMap<usize, (Gone, Instant)>,
    /// The ranks that it cannot get data to, though they may live.
    unreachable: BTreeSet<usize>,
    /// The ranks that a call has failed on in a way that a broken path would explain, here and before the last shrinks.
    doubted: BTreeSet<usize>,
    doubted_before: BTreeSet<usize>,
    unconfirmed: Unconfirmed,
    arrivals: HashMap<(usize, Stream), TcpSocket>,
    workers: Vec<Weak<dyn IdleProgress>>,
    /// Whether the failure has been passed on.
    has_told: bool,
    has_left: bool,
    wait_states: WaitStates,
    collector: MismatchCollector,
    membership: Membership,
}

struct ServiceTask(Arc<Net>, AcceptQueue);

impl Drop for ServiceTask {
    fn drop(&mut self) {
        // It may hold other control services, whose end must not come under this one's lock.
        let service = std::mem::take(&mut *self.0.service());
        drop(service);
    }
}

pub(super) fn start(net: Arc<Net>, listeners: Listeners) -> Result<Task> {
    let mut service = ServiceTask(net, AcceptQueue::new(listeners));
    let mut posted_waits = PostedWaits::default();
    Task::start(move || {
        let ServiceTask(net, accept_queue) = &mut service;
        posted_waits.keep(net);
        let (control, local_rank) = net.place();
        control.publish_wait(local_rank, net.service().wait_states.story(net.me));
        net.service().attend(net, accept_queue)
    })
}

impl Net {
    fn service(&self) -> MutexGuard<'_, ControlService> {
        lock(&self.service)
    }

    /// Uses the control service from another thread, and wakes the monitor for what that has begun.
    fn with_service<T>(&self, act: impl FnOnce(&mut ControlService) -> T) -> T {
        let outcome = act(&mut self.service());
        self.waker.ring();
        outcome
    }

    pub fn take_arrival(&self, peer: usize, stream: Stream) -> Option<TcpSocket> {
        self.service().arrivals.remove(&(peer, stream))
    }

    /// The peers that have come for a connection, and not been given one yet.
    pub fn callers(&self, purpose: Purpose) -> Vec<usize> {
        self.service()
            .arrivals
            .keys()
            .filter(|(_, asked)| *asked == (purpose, 0))
            .map(|(peer, _)| *peer)
            .collect()
    }

    /// A count that has grown whenever there are new [`Self::callers`].
    #[inline]
    pub fn arrivals(&self) -> u64 {
        self.arrivals.load(Relaxed)
    }

    /// Has the control service finish what a worker has left to send after its calls have returned.
    pub fn look_after(&self, worker: Weak<dyn IdleProgress>) {
        self.service().workers.push(worker);
    }

    /// Whether a rank is known to have gone. From now on that will become known.
    pub fn is_gone(&self, rank: usize) -> bool {
        self.with_service(|service| {
            service.contact(self, rank);
            service.gone.contains_key(&rank)
        })
    }

    /// Passes a failure on without delay.
    pub fn spread_failure(&self) {
        self.waker.ring();
    }

    /// Tells the others that this rank will send no more, and ends its control service, unless a successor keeps that.
    pub fn leave(&self) {
        self.with_service(|service| {
            service.tell_of_failure(self);
            self.neighbours().into_iter().for_each(|peer| service.contact(self, peer));
            service.has_left = true;
            service.arrivals.clear();
            service.contacts.iter_mut().for_each(|contact| contact.say_farewell(self, &service.membership));
        });
        let is_told = |contact: &mut Contact| contact.socket.flush() || contact.liveness.is_none();
        Backoff::without_polling().until(FAREWELL, || self.service().contacts.iter_mut().all(is_told));
        let task = lock(&self.task).take();
        drop(task);
    }

    /// The peers through which news reaches all: those of a signature barrier, and each host's first rank and its others.
    fn neighbours(&self) -> BTreeSet<usize> {
        let residents = self.topology.beside(self.me);
        let mut peers = BTreeSet::from_iter(
            if residents[0] == self.me { &residents[1..] } else { &residents[..1] }.iter().copied(),
        );
        let mut signature_barrier = InterNodeSchedule::signature_barrier(&self.topology, self.me);
        while signature_barrier.advance() {
            peers.extend(
                signature_barrier.stages(0).flat_map(|(stage, _)| &stage.sends).map(|message| message.peer),
            );
        }
        peers
    }
}

impl Contact {
    fn say_farewell(&mut self, net: &Net, membership: &Membership) {
        let message = membership.parting_word(net.me, self.peer).into_iter().chain([ControlMessage::Left]);
        message.for_each(|message| self.socket.send(&encode(&message)));
    }
}

impl ControlService {
    /// Does all that is due, and returns what to sleep for.
    fn attend(&mut self, net: &Net, accept_queue: &mut AcceptQueue) -> PollSet {
        let mut poll_set = PollSet::new(TICK);
        net.waker.set(&mut poll_set);
        match accept_queue.answer(net) {
            Ok(members) => {
                members.into_iter().for_each(|(member, arrival)| self.admit(net, member, arrival));
                accept_queue.watch(&mut poll_set);
            }
            Err(error) => drop(net.control().fail(error.on_rank(net.me), 0)),
        }
        self.listen(net);
        self.ask_around(net);
        self.collect_mismatches(net);
        self.tell_of_failure(net);
        self.workers.retain(|worker| worker.upgrade().map(|worker| worker.progress_if_idle()).is_some());

        self.contacts.iter().for_each(|contact| contact.socket.watch(&mut poll_set));
        poll_set.at_most(if self.to_self.is_empty() { TICK } else { Duration::ZERO });
        poll_set
    }

    fn admit(&mut self, net: &Net, (peer, stream): (usize, Stream), socket: TcpSocket) {
        match stream {
            (Purpose::Control, _) => {
                let mut contact = Self::contact_over(net, peer, socket);
                if self.has_told
                    && let Some(message) = Self::failure(net)
                {
                    contact.socket.send(&encode(&message));
                }
                if self.has_left {
                    contact.say_farewell(net, &self.membership);
                }
                self.contacts.push(contact);
            }
            _ if self.has_left => {}
            _ => {
                self.arrivals.insert((peer, stream), socket);
                net.arrivals.fetch_add(1, Relaxed);
            }
        }
    }

    fn contact_over(net: &Net, peer: usize, mut socket: TcpSocket) -> Contact {
        socket.trust();
        Contact { peer, socket, liveness: Some(Self::liveness(net, peer)) }
    }

    fn liveness(net: &Net, peer: usize) -> Liveness {
        Liveness::new(net.address_table.peer_addresses[peer].address.get(), net.settings.host_timeout)
    }

    /// Whether a rank's process has ended, or it has dropped the communicator.
    fn has_ended(&self, rank: usize) -> bool {
        match self.gone.get(&rank) {
            Some((Gone::Died, since)) => {
                since.elapsed() > SECOND_OPINION || self.contacts.iter().all(|contact| contact.peer != rank)
            }
            Some((Gone::Left | Gone::Vanished, _)) => true,
            Some((Gone::CutOff | Gone::Elsewhere, _)) | None => false,
        }
    }

    /// Calls on a peer's control service, unless that has been done.
    fn contact(&mut self, net: &Net, peer: usize) {
        if peer == net.me || self.gone.contains_key(&peer) || self.contacts.iter().any(|one| one.peer == peer)
        {
            return;
        }
        self.call_on(net, peer);
    }

    fn call_on(&mut self, net: &Net, peer: usize) {
        match net.address_table.connect(net.me, peer, (Purpose::Control, 0)) {
            Ok(socket) => self.contacts.push(Self::contact_over(net, peer, socket)),
            Err(error) => drop(net.fail(error)),
        }
    }

    /// Sends on every connection to the peer, so that none ends without what was said last.
    fn tell(&mut self, net: &Net, peer: usize, message: &ControlMessage) {
        self.contact(net, peer);
        self.to_self.extend((peer == net.me).then(|| message.clone()));
        let contacts = self.contacts.iter_mut().filter(|contact| contact.peer == peer);
        contacts.for_each(|contact| contact.socket.send(&encode(&message)));
    }

    /// Tells this rank's neighbours, some others, and all that it is in touch with.
    fn tell_all(&mut self, net: &Net, others: impl IntoIterator<Item = usize>, message: &ControlMessage) {
        net.neighbours().into_iter().chain(others).for_each(|peer| self.contact(net, peer));
        let message = encode(message);
        self.contacts.iter_mut().for_each(|contact| contact.socket.send(&message));
    }

    fn failure(net: &Net) -> Option<ControlMessage> {
        net.control()
            .check()
            .err()
            .map(|cause| ControlMessage::Failed(net.control().abort_flag().stop_from.load(Acquire), cause))
    }

    fn tell_of_failure(&mut self, net: &Net) {
        if !self.has_told
            && let Some(failure) = Self::failure(net)
        {
            self.has_told = true;
            let ranks = if net.control().claim_telling() { 0..net.size() } else { 0..0 };
            let spread = ranks.step_by(net.size().div_ceil(FIRST_TOLD));
            self.tell_all(net, spread, &failure);
        }
    }

    fn listen(&mut self, net: &Net) {
        let mut look = PollSet::new(Duration::ZERO);
        self.contacts.iter().for_each(|contact| contact.socket.watch(&mut look));
        let mut has_news = look.wait();
        let mut lost = Vec::new();
        let mut answered = Vec::new();
        let mut heard: Vec<_> = self.to_self.drain(..).map(|message| (net.me, message)).collect();
        self.contacts.retain_mut(|Contact { peer, socket, liveness }| {
            let was_unproven = socket.awaits_proof();
            let mut outcome =
                if has_news.next() == Some(true) || was_unproven { socket.receive() } else { Ok(None) };
            while let Ok(Some(message)) = outcome {
                heard.extend(decode(&message).map(|message| (*peer, message)));
                outcome = socket.receive();
            }
            if let Err(why) = &outcome {
                lost.push((*peer, Gone::of(why, !socket.awaits_proof())));
            } else if liveness.take_if(|liveness| liveness.is_lost(socket)).is_some() {
                lost.push((*peer, Gone::CutOff));
            } else if was_unproven && !socket.awaits_proof() {
                answered.push(*peer);
            }
            outcome.is_ok()
        });
        for peer in answered {
            if let Some((how @ Gone::Died, _)) = self.gone.get_mut(&peer) {
                *how = Gone::CutOff;
            }
        }
        // What a rank said before it went must not be answered by calling on it again.
        lost.retain(|(peer, how)| self.lose(net, *peer, *how));
        heard.into_iter().for_each(|(peer, message)| self.hear(net, peer, message));
        // A connection also ends when the other kernel has given up on it, during an outage.
        lost.retain(|(peer, _)| !self.has_left && matches!(self.gone.get(peer), Some((Gone::Died, _))));
        lost.into_iter().for_each(|(peer, _)| self.call_on(net, peer));
    }

    /// Returns whether that is news.
    fn lose(&mut self, net: &Net, peer: usize, how: Gone) -> bool {
        let is_news = !self.gone.contains_key(&peer);
        let with_it =
            net.topology.beside(peer).iter().copied().filter(|rank| how == Gone::CutOff && *rank != net.me);
        for rank in with_it.chain([peer]) {
            let known = self.gone.entry(rank).or_insert((how, Instant::now()));
            known.0 = if known.0 == Gone::Vanished && how != Gone::CutOff { how } else { known.0 };
            self.unreachable.extend((how == Gone::CutOff).then_some(rank));
        }
        is_news
    }

    /// One such failure may be chance. After a second, a shrink that kept both ranks would only fail again.
    fn doubt_path_to(&mut self, peer: usize) {
        self.doubted.insert(peer);
        self.unreachable.extend(self.doubted_before.get(&peer));
    }

    /// Gives the ranks of a host that was cut off a new chance.
    fn reconsider(&mut self, net: &Net, peer: usize) {
        if !matches!(self.gone.get(&peer), Some((Gone::CutOff, _))) {
            return;
        }
        for &rank in net.topology.beside(peer) {
            if matches!(self.gone.get(&rank), Some((Gone::CutOff, _))) {
                self.gone.remove(&rank);
                self.unreachable.remove(&rank);
            }
            let contacts = self.contacts.iter_mut().filter(|contact| contact.peer == rank);
            contacts.for_each(|contact| contact.liveness = Some(Self::liveness(net, rank)));
        }
    }

    fn hear(&mut self, net: &Net, peer: usize, message: ControlMessage) {
        match message {
            ControlMessage::Failed(from, cause) => {
                self.tell_of_failure(net);
                net.control().claim_telling();
                net.control().fail(cause, from);
                self.tell_of_failure(net);
            }
            ControlMessage::Left => drop(self.gone.insert(peer, (Gone::Left, Instant::now()))),
            ControlMessage::Question => {
                self.tell(net, peer, &ControlMessage::Answer(self.wait_states.answer(net.me)))
            }
            ControlMessage::Answer(answer) => self.wait_states.hear(peer, answer),
            ControlMessage::Mismatch(message) => self.hear_mismatch_message(net, peer, message),
            ControlMessage::Membership(message) => self.hear_membership_message(net, peer, message),
        }
    }
}

impl Gone {
    /// What the error of a connection says of the rank at its other end. Only its own kernel can say that it has ended.
    fn of(why: &io::Error, has_answered: bool) -> Self {
        use ErrorKind::{
            BrokenPipe, ConnectionRefused, ConnectionReset, InvalidData, PermissionDenied, UnexpectedEof,
        };
        match (why.kind(), has_answered) {
            (UnexpectedEof | ConnectionReset | BrokenPipe, true) => Self::Died,
            (UnexpectedEof | ConnectionReset | BrokenPipe | ConnectionRefused | InvalidData, false) => {
                Self::Vanished
            }
            (PermissionDenied, false) if why.raw_os_error().is_none() => Self::Elsewhere,
            _ => Self::CutOff,
        }
    }
}
