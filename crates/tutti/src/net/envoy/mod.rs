//! The thread that answers a rank's door, and trades news with other envoys.
//!
//! A connection between two envoys also tells of its other end. The kernel closes it when that process ends, and gives
//! up on it when that host falls silent. A process that is only stopped leaves it open, and answers nothing.

mod council;
mod dispute;
mod vigil;

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, MutexGuard, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use council::{Council, Motion};
use dispute::{Court, Plea};
use serde::{Deserialize, Serialize};
use tutti_plan::hosts::Journey;
pub(crate) use vigil::{Awaited, KernelWatch, Vigil};
use vigil::{Blame, Vigils};

use super::Net;
use super::door::{Door, Purpose, hear_knock, knock};
use super::pipe::ucx::Worker;
use super::wire::Wire;
use crate::error::{Doing, lock};
use crate::os::poll::Nap;
use crate::os::private::Private;
use crate::os::socket::{Received, Socket};
use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(50);
/// How long a rank that leaves tries to say so.
const FAREWELL: Duration = Duration::from_millis(300);
/// Callers that have not knocked yet, beyond as many as could be members. With more, the oldest is dropped.
const MOST_STRANGERS: usize = 32;
/// A failure is passed on from envoy to envoy. In case some cannot, its finder tells this many itself.
const FIRST_TOLD: usize = 128;

#[derive(Clone, Serialize, Deserialize)]
enum News {
    /// Shows a caller that it got through.
    Welcome,
    /// The communicator has failed, from this collective on.
    Failed(u64, Vec<u8>),
    Left,
    /// Asks whom a rank waits for.
    Question,
    Answer(Option<Blame>),
    Plea(Plea),
    Motion(Motion),
}

/// How a rank has gone.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Gone {
    Left,
    Died,
    /// It had left or died before it was first called on.
    Vanished,
    CutOff,
}

/// A caller that has come for a line.
pub(super) enum Arrival {
    Far(Wire),
    /// With the memory of a ring.
    Near(Private<Socket>, OwnedFd),
}

struct Contact {
    peer: usize,
    wire: Wire,
    has_spoken: bool,
}

/// What an envoy knows. Its rank's other threads use it too, and none sleeps with it locked.
#[derive(Default)]
pub(super) struct Envoy {
    /// There are two for a peer if both called at once.
    contacts: Vec<Contact>,
    to_self: Vec<News>,
    gone: HashMap<usize, (Gone, Instant)>,
    arrivals: HashMap<(usize, Purpose), Arrival>,
    workers: Vec<Weak<Worker>>,
    /// Whether the failure has been passed on.
    has_told: bool,
    leaves_by: Option<Instant>,
    vigils: Vigils,
    court: Court,
    council: Council,
}

pub(super) fn start(net: Arc<Net>, door: Door) -> Result<JoinHandle<()>> {
    let run = move || {
        let mut porch = Porch { door, far: Vec::new(), near: Vec::new() };
        std::iter::from_fn(|| net.envoy().attend(&net, &mut porch)).for_each(|nap| drop(nap.take()));
    };
    std::thread::Builder::new().name("tutti-envoy".to_owned()).spawn(run).doing("start the envoy's thread")
}

impl Net {
    fn envoy(&self) -> MutexGuard<'_, Envoy> {
        lock(&self.envoy)
    }

    /// Uses the envoy from another thread, and wakes its own for what that has begun.
    fn with_envoy<T>(&self, act: impl FnOnce(&mut Envoy) -> T) -> T {
        let outcome = act(&mut self.envoy());
        self.bell.ring();
        outcome
    }

    pub(super) fn take_arrival(&self, peer: usize, purpose: Purpose) -> Option<Arrival> {
        self.envoy().arrivals.remove(&(peer, purpose))
    }

    /// The peers that have come for a line, and not been given one yet.
    pub(super) fn callers(&self, purpose: Purpose) -> Vec<usize> {
        self.envoy().arrivals.keys().filter(|(_, asked)| *asked == purpose).map(|(peer, _)| *peer).collect()
    }

    /// Has the envoy finish what a worker has left to send after its calls have returned.
    pub(super) fn look_after(&self, worker: &Arc<Worker>) {
        self.envoy().workers.push(Arc::downgrade(worker));
    }

    /// Whether a rank is known to have gone. From now on that will become known.
    pub(crate) fn is_gone(&self, rank: usize) -> bool {
        self.with_envoy(|envoy| {
            envoy.contact(self, rank);
            envoy.gone.contains_key(&rank)
        })
    }

    /// Passes a failure on without delay.
    pub(crate) fn spread_failure(&self) {
        self.bell.ring();
    }

    /// Tells the others that this rank will send no more, and ends its envoy.
    pub(crate) fn leave(&self) {
        self.with_envoy(|envoy| {
            envoy.tell_of_failure(self, true);
            envoy.tell_all(self, [], &News::Left);
            envoy.leaves_by = Some(Instant::now() + FAREWELL);
        });
        lock(&self.thread).take().map(JoinHandle::join);
        *self.envoy() = Envoy::default();
    }

    /// The peers of this rank in a roll call. Through them, news reaches all.
    fn neighbours(&self) -> BTreeSet<usize> {
        let (mut roll_call, mut peers) = (Journey::roll_call(&self.atlas, self.me), BTreeSet::new());
        while roll_call.advance() {
            peers.extend(roll_call.stages().flat_map(|(stage, ..)| &stage.sends).map(|message| message.peer));
        }
        peers
    }
}

/// A door, and the callers at it that have yet to knock.
struct Porch {
    door: Door,
    far: Vec<Wire>,
    near: Vec<Private<Socket>>,
}

impl Porch {
    /// Returns the members that have knocked. No stranger can fail this, or hold it up.
    fn answer(&mut self, net: &Net) -> Result<Vec<((usize, Purpose), Arrival)>> {
        let mut members = Vec::new();
        for _ in 0..MOST_STRANGERS {
            let far = self.door.far.accept().doing("accept another rank");
            match (far, self.door.near.accept()) {
                (Ok(None), Ok(None)) => break,
                (Ok(far), Ok(near)) => {
                    self.far.extend(far);
                    self.near.extend(near.filter(Socket::peer_is_this_user).map(Private::new));
                }
                // They may have taken the last descriptors.
                _ if !self.far.is_empty() => self.far.clear(),
                (Err(error), _) | (_, Err(error)) => return Err(error),
            }
        }
        let surplus = [self.far.len(), self.near.len()]
            .map(|callers| callers.saturating_sub(MOST_STRANGERS + 6 * net.size()));
        for mut wire in std::mem::take(&mut self.far).into_iter().skip(surplus[0]) {
            match wire.receive() {
                Ok(None) => self.far.push(wire),
                Ok(Some(message)) => {
                    members.extend(hear_knock(&net.directory, &message).zip(Some(Arrival::Far(wire))))
                }
                Err(_) => {}
            }
        }
        for socket in std::mem::take(&mut self.near).into_iter().skip(surplus[1]) {
            match socket.receive() {
                Ok(Received::Nothing) => self.near.push(socket),
                Ok(Received::Message(message, mut memory)) => {
                    if let Some(member) = hear_knock(&net.directory, &message) {
                        let memory =
                            memory.pop().ok_or(rustix::io::Errno::MFILE).doing("receive a peer's memory")?;
                        members.push((member, Arrival::Near(socket, memory)));
                    }
                }
                Ok(Received::Closed) | Err(_) => {}
            }
        }
        Ok(members)
    }

    fn watch(&self, nap: &mut Nap) {
        nap.until(&self.door.far, true, false);
        nap.until(&*self.door.near, true, false);
        self.far.iter().for_each(|wire| wire.watch(nap));
        self.near.iter().for_each(|socket| nap.until(&**socket, true, false));
    }
}

impl Envoy {
    /// Does all that is due, and returns what to sleep for, unless the rank has left.
    fn attend(&mut self, net: &Net, porch: &mut Porch) -> Option<Nap> {
        let mut nap = Nap::new(TICK);
        net.bell.set(&mut nap);
        match porch.answer(net) {
            Ok(members) => {
                members.into_iter().for_each(|(member, arrival)| self.admit(net, member, arrival));
                porch.watch(&mut nap);
            }
            Err(error) => drop(net.control.fail(error.on_rank(net.me), 0)),
        }
        self.listen(net);
        self.ask_around(net);
        self.hold_court(net);
        self.tell_of_failure(net, true);
        self.workers.retain(|worker| worker.upgrade().map(|worker| worker.progress_if_idle()).is_some());

        self.contacts.iter().for_each(|contact| contact.wire.watch(&mut nap));
        nap.at_most(if self.to_self.is_empty() { TICK } else { Duration::ZERO });
        let is_done =
            |time| Instant::now() > time || self.contacts.iter().all(|contact| contact.wire.is_flushed());
        (!self.leaves_by.is_some_and(is_done)).then_some(nap)
    }

    fn admit(&mut self, net: &Net, (peer, purpose): (usize, Purpose), arrival: Arrival) {
        match (purpose, arrival) {
            (Purpose::News, Arrival::Far(wire)) => {
                let failure = Self::failure(net).filter(|_| self.has_told);
                let news =
                    [News::Welcome].into_iter().chain(failure).chain(self.leaves_by.map(|_| News::Left));
                let wire = self.add_contact(net, peer, wire, true);
                news.for_each(|news| wire.send(&news.encode()));
            }
            (_, arrival) => drop(self.arrivals.insert((peer, purpose), arrival)),
        }
    }

    fn add_contact(&mut self, net: &Net, peer: usize, mut wire: Wire, has_spoken: bool) -> &mut Wire {
        wire.trust();
        // Without it, only the call's own timeout ends a wait for a silent host.
        let _ = wire.give_up_after(net.settings.host_timeout);
        let index = self.contacts.len();
        self.contacts.push(Contact { peer, wire, has_spoken });
        &mut self.contacts[index].wire
    }

    /// Calls on a peer's envoy, unless that has been done.
    fn contact(&mut self, net: &Net, peer: usize) {
        if peer == net.me || self.gone.contains_key(&peer) || self.contacts.iter().any(|one| one.peer == peer)
        {
            return;
        }
        match Wire::connect(net.directory.cards[peer].address.get()).doing("connect to another rank") {
            Ok(wire) => {
                self.add_contact(net, peer, wire, false).send(&knock(&net.directory, net.me, Purpose::News))
            }
            Err(error) => drop(net.fail(error)),
        }
    }

    /// Sends on every connection to the peer, so that none ends without what was said last.
    fn tell(&mut self, net: &Net, peer: usize, news: &News) {
        self.contact(net, peer);
        self.to_self.extend((peer == net.me).then(|| news.clone()));
        let contacts = self.contacts.iter_mut().filter(|contact| contact.peer == peer);
        contacts.for_each(|contact| contact.wire.send(&news.encode()));
    }

    /// Tells this rank's neighbours, some others, and all that it is in touch with.
    fn tell_all(&mut self, net: &Net, others: impl IntoIterator<Item = usize>, news: &News) {
        net.neighbours().into_iter().chain(others).for_each(|peer| self.contact(net, peer));
        let message = news.encode();
        self.contacts.iter_mut().for_each(|contact| contact.wire.send(&message));
    }

    fn failure(net: &Net) -> Option<News> {
        net.control
            .check()
            .err()
            .map(|cause| News::Failed(net.control.alarm().stop_from.load(Acquire), cause.encode()))
    }

    fn tell_of_failure(&mut self, net: &Net, is_finder: bool) {
        if !self.has_told
            && let Some(failure) = Self::failure(net)
        {
            self.has_told = true;
            let spread = (0..net.size()).step_by(net.size().div_ceil(FIRST_TOLD)).filter(|_| is_finder);
            self.tell_all(net, spread, &failure);
        }
    }

    fn listen(&mut self, net: &Net) {
        let mut look = Nap::new(Duration::ZERO);
        self.contacts.iter().for_each(|contact| contact.wire.watch(&mut look));
        let (mut has_news, mut ended) = (look.take(), Vec::new());
        let mut heard: Vec<_> = self.to_self.drain(..).map(|news| (net.me, news)).collect();
        self.contacts.retain_mut(|Contact { peer, wire, has_spoken }| {
            let mut outcome = if has_news.next() == Some(true) { wire.receive() } else { Ok(None) };
            while let Ok(Some(message)) = outcome {
                heard.extend(postcard::from_bytes(&message).ok().map(|news| (*peer, news)));
                (*has_spoken, outcome) = (true, wire.receive());
            }
            outcome.map_err(|why| ended.push((*peer, *has_spoken, why))).is_ok()
        });
        // What a rank said before it went must not be answered by calling on it again.
        ended.into_iter().for_each(|(peer, has_spoken, why)| self.lose(net, peer, has_spoken, &why));
        heard.into_iter().for_each(|(peer, news)| self.hear(net, peer, news));
    }

    fn lose(&mut self, net: &Net, peer: usize, has_spoken: bool, why: &io::Error) {
        use ErrorKind::*;
        let how = match why.kind() {
            TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown => Gone::CutOff,
            _ if has_spoken => Gone::Died,
            _ => Gone::Vanished,
        };
        let with_it = net.atlas.beside(peer).filter(|rank| how == Gone::CutOff && *rank != net.me);
        for rank in with_it.chain([peer]) {
            let known = self.gone.entry(rank).or_insert((how, Instant::now()));
            known.0 = if known.0 == Gone::Vanished { how } else { known.0 };
        }
    }

    fn hear(&mut self, net: &Net, peer: usize, news: News) {
        match news {
            News::Welcome => {}
            News::Failed(from, cause) => {
                self.tell_of_failure(net, true);
                net.control.fail(Error::decode(&cause), from);
                self.tell_of_failure(net, false);
            }
            News::Left => drop(self.gone.insert(peer, (Gone::Left, Instant::now()))),
            News::Question => self.tell(net, peer, &News::Answer(self.vigils.own_blame(net.me))),
            News::Answer(blame) => self.vigils.hear(peer, blame),
            News::Plea(plea) => self.hear_plea(net, peer, plea),
            News::Motion(motion) => self.hear_motion(net, peer, motion),
        }
    }
}

impl News {
    fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).unwrap_or_default()
    }
}
