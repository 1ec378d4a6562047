//! Runs one rank's schedule, and notes what it would read and write.

use std::convert::Infallible;
use std::ops::Range;

use super::Actor;
use super::scene::{Address, Buffer, Scene};
use crate::{Executor, Exposed, Place, Schedule};

pub(super) struct ReduceCopy {
    pub(super) actor: Actor,
    pub(super) sources: Vec<Address>,
    pub(super) destinations: Vec<Address>,
    pub(super) len: u64,
    pub(super) folds: bool,
    /// The bytes written for each byte read.
    pub(super) growth: u64,
}

impl ReduceCopy {
    /// A peer's buffer may be touched only while that peer is sure to be inside the call.
    pub(super) fn check_lease(&self, inside: Range<u64>) -> Result<(), String> {
        for (buffer, _) in self.sources.iter().chain(&self.destinations) {
            if let Buffer::Input { rank, .. } | Buffer::Output { rank, .. } = buffer
                && *rank != self.actor.rank
                && !inside.contains(&self.actor.phase)
            {
                return Err(format!("{:?} touches {buffer:?} outside its owner's call", self.actor));
            }
        }
        Ok(())
    }
}

/// The executor that only notes one rank's reduce-copies.
pub(super) struct Recorder<'a> {
    pub(super) scene: &'a Scene,
    pub(super) index: usize,
    pub(super) schedules: &'a [Schedule],
    pub(super) exposes: Exposed,
    pub(super) actor: Actor,
    pub(super) moves: &'a mut Vec<ReduceCopy>,
}

impl Recorder<'_> {
    fn address(&self, place: Place, writing: bool) -> Address {
        let (call, Actor { rank: me, channel, phase }) = (self.index, self.actor);
        let half = (phase + u64::from(writing)) % 2;
        let addresses = |rank, offset| self.scene.addresses(call, rank, offset);
        let lent = |rank: usize| &self.schedules[rank].direct;
        match place {
            Place::Input(offset) => addresses(me, offset)[0],
            Place::Output(offset) => addresses(me, offset)[1],
            Place::PeerInput(rank, offset) => {
                addresses(rank, lent(rank).send_span(me, &self.scene.ends).start + offset)[0]
            }
            Place::PeerOutput(rank, offset) => addresses(rank, lent(rank).receive_span(me).start + offset)[1],
            Place::Inline(from, to) => (Buffer::Inline { from, to, channel, half }, 0),
            Place::Scratch(rank, offset) => (Buffer::Scratch { rank, channel, half }, offset),
        }
    }
}

impl Executor for Recorder<'_> {
    type Error = Infallible;

    fn copy(&mut self, from: Place, to: Place, len: u64) {
        let sources = vec![self.address(from, false)];
        let destinations = vec![self.address(to, true)];
        self.moves.push(ReduceCopy {
            actor: self.actor,
            sources,
            destinations,
            len,
            folds: false,
            growth: 1,
        });
    }

    fn reduce_copy(
        &mut self,
        sources: impl Iterator<Item = Place>,
        destinations: impl Iterator<Item = Place>,
        len: u64,
    ) {
        let sources = sources.map(|place| self.address(place, false)).collect();
        let destinations = destinations.map(|place| self.address(place, true)).collect();
        self.moves.push(ReduceCopy {
            actor: self.actor,
            sources,
            destinations,
            len,
            folds: self.scene.call.op.is_some(),
            growth: self.scene.growth(),
        });
    }

    fn exchange_headers(&mut self) -> Result<Exposed, Infallible> {
        self.round().map(|()| self.exposes)
    }

    fn round(&mut self) -> Result<(), Infallible> {
        self.actor.phase += 1;
        Ok(())
    }
}
