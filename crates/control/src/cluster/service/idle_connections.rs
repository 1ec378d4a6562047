//! Connections that tell a rank which has ended from one behind a firewall.
//!
//! A firewall can refuse and reset connections just as the kernel of an ended process does. But it does not close one in order,
//! and that kernel always does if the process had read all its data. So from set-up on, each rank watches ranks of the next hosts
//! over connections that carry nothing. The hosts form a ring, so each side of a partition has a rank that watches the other.

use std::io::ErrorKind;

use tutti_base::os::poll::PollSet;
use tutti_plan::hosts::HostTopology;

use crate::cluster::liveness::{KEEPALIVE, Probe};
use crate::cluster::tcp::TcpSocket;
use crate::cluster::{Net, Purpose};

/// How many of the next hosts a rank watches, so that the ring holds if fewer than that have ended.
const HOSTS_WATCHED: usize = 3;
/// The message to a watcher that this rank has gone on without it.
const WENT_ON: &[u8] = &[];

#[derive(Default)]
pub(super) struct IdleConnections {
    watched: Vec<Watched>,
    /// The ranks that watch this one. They write nothing after their handshake, so this end never has unread data.
    watchers: Vec<(usize, TcpSocket)>,
    /// Whether one has been reset, has timed out, or has brought [`WENT_ON`].
    has_broken: bool,
    /// Whether one could not be made. Either its rank ended during set-up, or a firewall was there already.
    pub(super) was_refused: bool,
}

struct Watched {
    socket: TcpSocket,
    probe: Probe,
    /// Whether a probe has been refused. If that was for the rank's end, the connection is about to close.
    has_refused: bool,
}

impl IdleConnections {
    /// A rank that cannot connect goes without. Its first call will report the cause.
    pub(super) fn open(net: &Net) -> Self {
        let watch = |peer: usize| {
            let socket = net.address_table.connect(net.me, peer, (Purpose::Idle, 0)).ok()?;
            let probe = Probe::new(net.address_table.peer_addresses[peer].address.get());
            Some(Watched { socket, probe, has_refused: false })
        };
        let steps = 1..net.topology.hosts().min(1 + HOSTS_WATCHED);
        let peers = steps.flat_map(|step| watched_by(&net.topology, net.me, step));
        Self { watched: peers.filter_map(watch).collect(), ..Self::default() }
    }

    pub(super) fn admit(&mut self, watcher: usize, socket: TcpSocket) {
        self.watchers.push((watcher, socket));
    }

    /// Drops the connections that have ended, and notes how.
    pub(super) fn listen(&mut self, net: &Net) {
        self.watchers.retain_mut(|(_, socket)| socket.receive().is_ok());
        self.watched.retain_mut(|Watched { socket, .. }| {
            let was_unproven = socket.awaits_proof();
            let outcome = socket.receive();
            if was_unproven && !socket.awaits_proof() {
                // Any outage after which the other host could go on alone must break it.
                let _ = socket.keep_alive(KEEPALIVE, net.settings.host_timeout);
            }
            match &outcome {
                Ok(None) => {}
                Err(_) if socket.awaits_proof() => self.was_refused = true,
                Err(why) if why.kind() == ErrorKind::UnexpectedEof => {}
                Ok(Some(_)) | Err(_) => self.has_broken = true,
            }
            outcome.is_ok()
        });
    }

    /// Only a handshake is urgent. The rest can wait for the monitor's next round.
    pub(super) fn watch(&self, poll_set: &mut PollSet) {
        let sockets = self.watched.iter().map(|watched| &watched.socket);
        sockets.filter(|socket| socket.awaits_proof()).for_each(|socket| socket.watch(poll_set));
    }

    /// Tells the watchers that are not among these ascending `members`.
    pub(super) fn go_on_with(&mut self, members: &[usize]) {
        let left_out =
            self.watchers.iter_mut().filter(|(watcher, _)| members.binary_search(watcher).is_err());
        left_out.for_each(|(_, socket)| socket.send(WENT_ON));
    }

    /// Whether a rank may live although its connections are refused or reset.
    pub(super) fn has_sign_of_firewall(&self) -> bool {
        self.has_broken || self.watched.iter().any(|watched| watched.has_refused)
    }

    /// Brings [`Self::has_sign_of_firewall`] up to date. A shrink does so again and again.
    pub(super) fn probe(&mut self, net: &Net) {
        self.listen(net);
        // A firewall may answer only once a second, and the shrink's own connections need those answers.
        if self.has_sign_of_firewall() {
            return;
        }
        for watched in self.watched.iter_mut().filter(|watched| !watched.socket.awaits_proof()) {
            watched.probe.repeat(watched.socket.round_trip());
            watched.has_refused = watched.probe.is_refused();
        }
    }
}

/// The ranks that `me` watches on the host that is `step` places on. Every rank watches some, and every rank there is watched.
fn watched_by(topology: &HostTopology, me: usize, step: usize) -> Vec<usize> {
    let host = (topology.host_of(me) + step) % topology.hosts();
    let there = Vec::from_iter((0..topology.ranks()).filter(|rank| topology.host_of(*rank) == host));
    let here = topology.beside(me).len();
    let places = (topology.local_rank(me)..here.max(there.len())).step_by(here);
    places.map(|place| there[place % there.len()]).collect()
}
