//! A control service's connections to others, and what they tell of the ranks at their other ends.
//!
//! The kernel closes one when that process ends, and its [`Liveness`] tells when that host falls silent. A process that is only
//! stopped leaves it open, and answers nothing.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use tutti_base::codec::{decode, encode};
use tutti_base::os::poll::PollSet;

use super::{ControlMessage, ControlService};
use crate::cluster::liveness::Probe;
use crate::cluster::membership::Membership;
use crate::cluster::tcp::TcpSocket;
use crate::cluster::{Liveness, Net, Purpose};

/// How long a rank whose connection has ended has to answer at its listeners, and so show that it lives.
const SECOND_OPINION: Duration = Duration::from_millis(500);

/// How a rank has gone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Gone {
    Left,
    Died,
    /// It had left or died before it was first called on.
    Vanished,
    CutOff,
    /// Its listeners are those of another communicator.
    Elsewhere,
}

pub(super) struct Contact {
    pub(super) peer: usize,
    pub(super) socket: TcpSocket,
    /// None once its host has been given up. It stays open, since its end would pass for this rank's death.
    pub(super) liveness: Option<Liveness>,
}

impl Contact {
    pub(super) fn say_farewell(&mut self, net: &Net, membership: &Membership) {
        let went_on_message = membership.went_on_message(net.me).map(ControlMessage::Membership);
        went_on_message
            .iter()
            .chain([&ControlMessage::Left])
            .for_each(|message| self.socket.send(&encode(message)));
    }
}

impl ControlService {
    pub(super) fn contact_over(&self, net: &Net, peer: usize, mut socket: TcpSocket) -> Contact {
        socket.trust();
        if let Some(greeting) = self.membership.greeting(peer) {
            socket.send(&encode(&ControlMessage::Membership(greeting)));
        }
        Contact { peer, socket, liveness: Some(Self::liveness(net, peer)) }
    }

    fn liveness(net: &Net, peer: usize) -> Liveness {
        Liveness::new(net.address_table.peer_addresses[peer].address.get(), net.settings.host_timeout)
    }

    /// Whether a rank's process has ended, or it has dropped the communicator.
    pub(super) fn has_ended(&self, rank: usize) -> bool {
        match self.gone.get(&rank) {
            Some((Gone::Died, since)) => {
                since.elapsed() > SECOND_OPINION || self.contacts.iter().all(|contact| contact.peer != rank)
            }
            Some((Gone::Left, _)) => true,
            Some((Gone::Vanished, _)) => self.unconfirmed.rules_out_another_job(rank),
            Some((Gone::CutOff | Gone::Elsewhere, _)) | None => false,
        }
    }

    /// Whether a rank that seems to have ended could have gone on in another communicator, unheard.
    pub(super) fn may_have_gone_on(&self, net: &Net, rank: usize) -> bool {
        let is_remote = net.topology.host_of(rank) != net.topology.host_of(net.me);
        match self.gone.get(&rank) {
            Some((Gone::Vanished, _)) => is_remote,
            Some((Gone::Died, _)) => {
                self.once_cut_off.contains(&rank) || is_remote && self.once_reset.contains(&rank)
            }
            _ => false,
        }
    }

    /// Calls on a peer's control service, unless that has been done.
    pub(super) fn contact(&mut self, net: &Net, peer: usize) {
        if peer == net.me || self.gone.contains_key(&peer) || self.contacts.iter().any(|one| one.peer == peer)
        {
            return;
        }
        self.call_on(net, peer);
    }

    fn call_on(&mut self, net: &Net, peer: usize) {
        match net.address_table.connect(net.me, peer, (Purpose::Control, 0)) {
            Ok(socket) => self.contacts.push(self.contact_over(net, peer, socket)),
            Err(error) => drop(net.fail(error)),
        }
    }

    /// Sends on every connection to the peer, so that none ends without what was said last.
    pub(super) fn tell(&mut self, net: &Net, peer: usize, message: &ControlMessage) {
        self.contact(net, peer);
        self.to_self.extend((peer == net.me).then(|| message.clone()));
        let contacts = self.contacts.iter_mut().filter(|contact| contact.peer == peer);
        contacts.for_each(|contact| contact.socket.send(&encode(&message)));
    }

    pub(super) fn listen(&mut self, net: &Net) {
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
                self.once_reset.extend((why.kind() == ErrorKind::ConnectionReset).then_some(*peer));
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
                self.start_probe(net, peer);
            }
        }
        // After an outage, an old connection may yet fail beside a new one that works.
        let works = |contact: &Contact| contact.liveness.is_some() && !contact.socket.awaits_proof();
        lost.retain(|(peer, _)| !self.contacts.iter().any(|contact| contact.peer == *peer && works(contact)));
        // What a rank said before it went must not be answered by calling on it again.
        lost.retain(|(peer, how)| self.lose(net, *peer, *how));
        heard.into_iter().for_each(|(peer, message)| self.hear(net, peer, message));
        // A connection also ends when the other kernel has given up on it, during an outage.
        lost.retain(|(peer, _)| matches!(self.gone.get(peer), Some((Gone::Died, _))));
        lost.into_iter().for_each(|(peer, _)| self.call_on(net, peer));
    }

    /// Returns whether that is news.
    fn lose(&mut self, net: &Net, peer: usize, how: Gone) -> bool {
        let is_news = !self.gone.contains_key(&peer);
        let beside = net.topology.beside(peer);
        if how == Gone::CutOff && beside.iter().any(|rank| !self.gone.contains_key(rank)) {
            self.start_probe(net, peer);
        }
        let with_it = beside.iter().copied().filter(|rank| how == Gone::CutOff && *rank != net.me);
        for rank in with_it.chain([peer]) {
            let known = self.gone.entry(rank).or_insert((how, Instant::now()));
            known.0 = if known.0 == Gone::Vanished && how != Gone::CutOff { how } else { known.0 };
            if how == Gone::CutOff {
                self.unreachable.insert(rank);
                self.once_cut_off.insert(rank);
            }
        }
        is_news
    }

    fn start_probe(&mut self, net: &Net, peer: usize) {
        self.probes.insert(peer, Probe::new(net.address_table.peer_addresses[peer].address.get()));
    }

    /// Looks whether hosts that were cut off are back.
    pub(super) fn probe_lost_hosts(&mut self, net: &Net) {
        let mut back = Vec::new();
        for (peer, probe) in &mut self.probes {
            if probe.is_answered() {
                back.push(*peer);
            } else {
                probe.repeat(Duration::ZERO);
            }
        }
        back.into_iter().for_each(|peer| self.reconsider(net, peer));
    }

    /// One such failure may be chance. After a second, a shrink that kept both ranks would only fail again.
    pub(super) fn doubt_path_to(&mut self, peer: usize) {
        self.doubted.insert(peer);
        self.unreachable.extend(self.doubted_before.get(&peer));
    }

    /// Gives the ranks of a host that was cut off a new chance.
    pub(super) fn reconsider(&mut self, net: &Net, peer: usize) {
        for &rank in net.topology.beside(peer) {
            self.probes.remove(&rank);
            if !matches!(self.gone.get(&rank), Some((Gone::CutOff, _))) {
                continue;
            }
            self.gone.remove(&rank);
            self.unreachable.remove(&rank);
            let mut is_calling = false;
            for contact in self.contacts.iter_mut().filter(|contact| contact.peer == rank) {
                contact.liveness = Some(Self::liveness(net, rank));
                is_calling |= contact.socket.awaits_proof();
            }
            // An old connection's next retransmission may come as long after the outage as that has lasted.
            if !is_calling && self.membership.greeting(rank).is_some() {
                self.call_on(net, rank);
            }
        }
    }
}

impl Gone {
    /// What the error of a connection says of the rank at its other end. A firewall can make it look ended: see
    /// [`super::idle_connections`].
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
