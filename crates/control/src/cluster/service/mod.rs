//! The monitor's task for a rank across hosts: it answers the rank's listeners, and trades news with other control services.

mod accept_queue;
mod contacts;
mod idle_connections;
mod mismatch;
mod posted_waits;
mod shrink;
mod succession;
mod waiter;
mod waits;

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, MutexGuard, Weak};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tutti_base::codec::encode;
use tutti_base::monitor::{TICK, Task};
use tutti_base::os::poll::PollSet;
use tutti_base::sync::lock;
use tutti_base::wait::Backoff;
use tutti_base::{Error, Result};
use tutti_plan::hosts::InterNodeSchedule;

use super::liveness::Probe;
use super::membership::{self, Membership};
use super::tcp::TcpSocket;
use super::{Listeners, Net, Purpose, Stream};
use accept_queue::AcceptQueue;
use contacts::{Contact, Gone};
use idle_connections::IdleConnections;
use mismatch::{MismatchCollector, MismatchMessage};
use posted_waits::PostedWaits;
use succession::Unconfirmed;
use waits::{Answer, WaitStates};

pub use shrink::Agreement;
pub use waiter::{Awaited, WaitState};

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
    Membership(membership::Message),
}

/// A transport that may have data left to send after its calls have returned.
pub trait IdleProgress: Send + Sync {
    /// Makes progress, unless a call has since the last time.
    fn progress_if_idle(&self);
}

/// What a control service knows. Its rank's other threads use it too, and none sleeps with it locked.
#[derive(Default)]
pub(super) struct ControlService {
    /// A peer has several if both called at once, or after an outage.
    contacts: Vec<Contact>,
    to_self: Vec<ControlMessage>,
    gone: HashMap<usize, (Gone, Instant)>,
    /// The ranks that have been cut off, whether or not they are back.
    once_cut_off: BTreeSet<usize>,
    /// The ranks whose connection has been reset, which a firewall can do too.
    once_reset: BTreeSet<usize>,
    idle_connections: IdleConnections,
    /// For each host that is cut off, the rank whose silence has shown that. Only a shrink runs them.
    probes: HashMap<usize, Probe>,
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
    net.service().idle_connections = IdleConnections::open(&net);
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
        self.idle_connections.listen(net);
        self.ask_around(net);
        self.collect_mismatches(net);
        self.tell_of_failure(net);
        self.workers.retain(|worker| worker.upgrade().map(|worker| worker.progress_if_idle()).is_some());

        self.contacts.iter().for_each(|contact| contact.socket.watch(&mut poll_set));
        self.idle_connections.watch(&mut poll_set);
        poll_set.at_most(if self.to_self.is_empty() { TICK } else { Duration::ZERO });
        poll_set
    }

    fn admit(&mut self, net: &Net, (peer, stream): (usize, Stream), socket: TcpSocket) {
        match stream {
            (Purpose::Control, _) => {
                let mut contact = self.contact_over(net, peer, socket);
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
            (Purpose::Idle, _) => self.idle_connections.admit(peer, socket),
            _ if self.has_left => {}
            _ => {
                self.arrivals.insert((peer, stream), socket);
                net.arrivals.fetch_add(1, Relaxed);
            }
        }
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
