//! Ranks, their control services and a network, in simulated time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytemuck::Zeroable;
use proptest::prelude::RngExt;
use proptest::test_runner::TestRng;
use tutti_base::{ErrorKind, Result};
use tutti_plan::hosts::HostTopology;

use crate::cluster::PeerAddress;
use crate::cluster::membership::{Attempt, Decision, JoinRequest, Membership, Message, Survivor, View};

/// All times are in milliseconds.
pub(super) type Time = u64;

pub(super) const NEVER: Time = Time::MAX / 2;
pub(super) const TIMEOUT: Time = 30_000;
/// A connection gives a silent host up after so long, and up to one probe later.
pub(super) const HOST_TIMEOUT: Time = 2000;
const BETWEEN_PROBES: Time = 300;

pub(super) struct Scene {
    pub(super) topology: HostTopology,
    /// The pairs of hosts, in both orders, that cannot reach each other from the start until `healing`.
    pub(super) broken: BTreeSet<[usize; 2]>,
    pub(super) healing: Time,
    /// When each rank calls `shrink`, and when it is killed.
    pub(super) calls: Vec<Time>,
    pub(super) deaths: Vec<Time>,
    pub(super) suspects: BTreeSet<usize>,
    /// How often a rank calls again after `NoQuorum`.
    pub(super) retries: u32,
    /// Whether a rank ends after its last error. Otherwise it keeps the communicator.
    pub(super) exits: bool,
}

#[derive(Default)]
struct Rank<'a> {
    membership: Membership,
    attempt: Option<(Survivor<'a>, PeerAddress, Time)>,
    next_look: Time,
    ended: BTreeSet<usize>,
    cut_off: BTreeSet<usize>,
    has_ended: bool,
    outcome: Option<(Result<Decision>, Time)>,
}

/// One direction of a connection.
struct Pipe {
    /// Nothing overtakes what arrives at this time.
    busy_until: Time,
}

enum Event {
    Message(Message),
    /// The sender has ended, or has dropped the communicator.
    End,
    /// The sender's host has been silent for too long, unless it has been heard since.
    Silence,
    /// The sender's host answers a probe.
    Answer,
}

pub(super) struct World<'a> {
    scene: &'a Scene,
    random: &'a mut TestRng,
    now: Time,
    ranks: Vec<Rank<'a>>,
    /// By sender and receiver.
    pipes: BTreeMap<[usize; 2], Vec<Pipe>>,
    /// The ranks that know of a connection, each with its peer. One that is made in an outage is known only to its caller.
    contacts: BTreeSet<[usize; 2]>,
    heard: BTreeSet<[usize; 2]>,
    /// By time, and then in the order in which they were made.
    events: BTreeMap<(Time, usize), ([usize; 2], Event)>,
    made: usize,
}

impl<'a> World<'a> {
    /// What each rank's last shrink has returned by `end`, and when.
    pub(super) fn run(
        scene: &'a Scene,
        random: &'a mut TestRng,
        end: Time,
    ) -> Vec<Option<(Result<Decision>, Time)>> {
        let size = scene.topology.ranks();
        let ranks = scene.calls.iter().map(|call| Rank { next_look: *call, ..Rank::default() }).collect();
        let (pipes, contacts, heard, events) = Default::default();
        let mut world = Self { scene, random, now: 0, ranks, pipes, contacts, heard, events, made: 0 };
        let connected = if world.random.random() { 1.0 } else { 0.3 };
        for (rank, peer) in (0..size).flat_map(|rank| (0..rank).map(move |peer| (rank, peer))) {
            if world.random.random_bool(connected) {
                world.connect(rank, peer);
                world.contacts.insert([peer, rank]);
                world.time_silence(peer, rank);
            }
        }
        while world.now < end && world.ranks.iter().any(|rank| rank.next_look < NEVER) {
            while let Some(event) = world.events.first_entry().filter(|event| event.key().0 <= world.now) {
                let ([sender, receiver], event) = event.remove();
                world.deliver(sender, receiver, event);
            }
            (0..size).for_each(|rank| world.step(rank));
            world.now += 1;
        }
        world.ranks.into_iter().map(|rank| rank.outcome).collect()
    }

    fn step(&mut self, me: usize) {
        if self.now == self.scene.deaths[me] {
            self.end(me);
        }
        if self.now < self.ranks[me].next_look {
            return;
        }
        self.ranks[me].next_look = self.now + self.random.random_range(1..50);
        let outcome = self.advance(me).transpose();
        let rank = &mut self.ranks[me];
        if let Some(outcome) = &outcome
            && let Some((survivor, ..)) = rank.attempt.take()
        {
            survivor.end(&mut rank.membership, outcome.as_ref().err());
        }
        self.flush(me);
        let Some(outcome) = outcome else { return };
        let rank = &mut self.ranks[me];
        let has_failed = outcome.is_err();
        let has_no_quorum = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NoQuorum);
        if has_no_quorum && rank.membership.refusals <= self.scene.retries {
            return;
        }
        (rank.outcome, rank.next_look) = (Some((outcome, self.now)), NEVER);
        if has_failed && self.scene.exits {
            self.end(me);
        } else if !has_failed && self.random.random_bool(0.5) {
            // It drops the old communicator, whose control service still answers.
            self.peers_of(me).into_iter().for_each(|peer| self.say_farewell(me, peer));
        }
    }

    fn advance(&mut self, me: usize) -> Result<Option<Decision>> {
        let Scene { topology, suspects, .. } = self.scene;
        if self.ranks[me].attempt.is_none() {
            let counted = self.ranks[me].membership.counted(me, topology.ranks(), &[])?;
            for peer in self.ranks[me].cut_off.clone() {
                if self.ranks[me].membership.refusals > 0 {
                    self.reconsider(me, peer);
                }
                self.probe(me, peer);
            }
            let (suspects, timeout) = (suspects.clone(), Duration::from_millis(TIMEOUT));
            let attempt = Attempt { me, topology, counted, suspects, timeout, rivals: Default::default() };
            let mut peer_address = PeerAddress::zeroed();
            peer_address.host = self.random.random();
            let survivor = Survivor::new(attempt, &mut self.ranks[me].membership);
            self.ranks[me].attempt = Some((survivor, peer_address, self.now));
        }
        let Rank { membership, attempt, ended, cut_off, .. } = &mut self.ranks[me];
        let (survivor, peer_address, began) = attempt.as_mut().unwrap();
        let (ended, unreachable) = (ended.clone(), cut_off.clone());
        let view = View {
            now: Duration::from_millis(self.now - *began),
            gone: &ended | &unreachable,
            request: JoinRequest {
                peer_address: *peer_address,
                ended,
                ended_without_notice: BTreeSet::new(),
                suspects_network: !unreachable.is_empty(),
                stopped: BTreeSet::new(),
                unreachable,
            },
            has_failed: true,
        };
        survivor.advance(membership, &view)
    }

    fn deliver(&mut self, peer: usize, me: usize, event: Event) {
        if self.ranks[me].has_ended {
            return;
        }
        match event {
            Event::Message(message) => {
                self.heard.insert([peer, me]);
                if message.is_from_shrink() {
                    self.reconsider(me, peer);
                }
                self.ranks[me].membership.hear(me, peer, message);
                self.flush(me);
            }
            Event::End => _ = self.ranks[me].ended.insert(peer),
            Event::Silence if self.heard.contains(&[peer, me]) => {}
            Event::Silence => {
                self.ranks[me].cut_off.extend(self.scene.topology.beside(peer));
                self.probe(me, peer);
            }
            Event::Answer if self.ranks[me].attempt.is_some() => self.reconsider(me, peer),
            Event::Answer => {}
        }
        let rank = &mut self.ranks[me];
        if rank.attempt.is_some() {
            rank.next_look = rank.next_look.min(self.now + self.random.random_range(0..6));
        }
    }

    fn flush(&mut self, me: usize) {
        for (peer, message) in std::mem::take(&mut self.ranks[me].membership.outbox) {
            let is_gone = self.ranks[me].ended.contains(&peer) || self.ranks[me].cut_off.contains(&peer);
            if !is_gone && !self.contacts.contains(&[me, peer]) {
                self.connect(me, peer);
            }
            self.send(me, peer, || Event::Message(message.clone()));
        }
    }

    /// On every connection, as a control service does.
    fn send(&mut self, me: usize, peer: usize, event: impl Fn() -> Event) {
        for index in 0..self.pipes.get(&[me, peer]).map_or(0, Vec::len) {
            self.send_on(me, peer, index, event());
        }
    }

    fn send_on(&mut self, me: usize, peer: usize, index: usize, event: Event) {
        let sent = match self.is_broken(me, peer) {
            // The next retransmission.
            true => self.scene.healing + self.random.random_range(0..self.scene.healing.min(4000)),
            false => self.now,
        };
        let latency = if self.random.random_bool(0.1) { 50 } else { 3 };
        let pipe = &mut self.pipes.get_mut(&[me, peer]).unwrap()[index];
        if pipe.busy_until <= self.now || self.now >= self.scene.healing || sent == self.now {
            pipe.busy_until = pipe.busy_until.max(sent + self.random.random_range(1..=latency));
        }
        let time = pipe.busy_until;
        self.schedule(time, [me, peer], event);
    }

    fn connect(&mut self, me: usize, peer: usize) {
        for [from, to] in [[me, peer], [peer, me]] {
            let pipes = self.pipes.entry([from, to]).or_default();
            pipes.push(Pipe { busy_until: 0 });
            let index = pipes.len() - 1;
            if self.ranks[from].has_ended {
                self.send_on(from, to, index, Event::End);
            } else if let Some(greeting) = self.ranks[from].membership.greeting(to) {
                self.send_on(from, to, index, Event::Message(greeting));
            }
        }
        self.contacts.insert([me, peer]);
        self.contacts.extend((!self.is_broken(me, peer)).then_some([peer, me]));
        self.time_silence(me, peer);
    }

    fn time_silence(&mut self, me: usize, peer: usize) {
        let time = self.now + HOST_TIMEOUT + self.random.random_range(0..BETWEEN_PROBES);
        // The last probe before that may have just missed the healing.
        if self.is_broken(me, peer) && time < self.scene.healing + self.random.random_range(0..BETWEEN_PROBES)
        {
            self.schedule(time, [peer, me], Event::Silence);
        }
    }

    fn probe(&mut self, me: usize, peer: usize) {
        let time = match self.is_broken(me, peer) {
            true => self.scene.healing + self.random.random_range(0..BETWEEN_PROBES),
            false => self.now,
        };
        self.schedule(time + 1, [peer, me], Event::Answer);
    }

    fn reconsider(&mut self, me: usize, peer: usize) {
        for &rank in self.scene.topology.beside(peer) {
            if self.ranks[me].cut_off.remove(&rank) && self.contacts.contains(&[me, rank]) {
                match self.ranks[me].membership.greeting(rank) {
                    Some(_) => self.connect(me, rank),
                    None => self.time_silence(me, rank),
                }
            }
        }
    }

    fn say_farewell(&mut self, me: usize, peer: usize) {
        if let Some(message) = self.ranks[me].membership.went_on_message(me) {
            self.send(me, peer, || Event::Message(message.clone()));
        }
        self.send(me, peer, || Event::End);
    }

    fn end(&mut self, me: usize) {
        self.ranks[me].has_ended = true;
        self.ranks[me].next_look = NEVER;
        // Its kernel drops some of what it had not sent yet.
        let (now, random) = (self.now, &mut *self.random);
        let unsent = BTreeSet::from_iter((0..self.ranks.len()).filter(|_| random.random_bool(0.5)));
        if now == self.scene.deaths[me] {
            self.events.retain(|_, ([from, to], event)| {
                *from != me || !unsent.contains(to) || !matches!(event, Event::Message(_))
            });
        }
        self.peers_of(me).into_iter().for_each(|peer| self.send(me, peer, || Event::End));
    }

    fn peers_of(&self, me: usize) -> Vec<usize> {
        self.pipes.keys().filter(|[from, _]| *from == me).map(|[_, to]| *to).collect()
    }

    fn is_broken(&self, me: usize, peer: usize) -> bool {
        self.now < self.scene.healing
            && self.scene.broken.contains(&[me, peer].map(|rank| self.scene.topology.host_of(rank)))
    }

    fn schedule(&mut self, time: Time, between: [usize; 2], event: Event) {
        self.made += 1;
        self.events.insert((time, self.made), (between, event));
    }
}
