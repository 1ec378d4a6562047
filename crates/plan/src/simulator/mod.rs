//! Runs schedules on symbols instead of numbers, to show that each output gets the right inputs in the right
//! order, and that nothing races, stalls or strays.
//!
//! Rounds cut each channel's time into *phases*. Two ranks' accesses are ordered only if they are in the same channel
//! and in different phases, so replaying phase by phase sees every race that any timing could produce.

mod hosts;
mod messages;
mod slices;

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::Range;

pub use hosts::{Simulation, Traffic, traffic};
pub use messages::{Action, SIMULATED_LIMIT, simulate_messages, simulate_rings};
pub use slices::{Sent, simulate_p2p};

use crate::{Call, Collective, Executor, Exposed, Place, Protocol, Schedule, Tuning};

/// One call, as all ranks make it.
#[derive(Clone, Debug)]
pub struct Scene {
    /// The call.
    pub call: Call,
    /// Whether each rank's input and output lie in one buffer, where the call allows that.
    pub in_place: bool,
    /// Whether each rank's buffers could be reached directly.
    pub reachable: Vec<bool>,
    /// Where the shards of an uneven reduce-scatter end, in bytes.
    pub ends: Vec<u64>,
}

/// Runs the scenes back to back, and returns the protocol of each or the first flaw.
pub fn simulate(ranks: usize, tuning: &Tuning, scenes: &[Scene]) -> Result<Vec<Protocol>, String> {
    simulate_with(ranks, tuning, scenes, |call, rank| Schedule::new(call, rank, ranks, tuning))
}

/// Like [`simulate`], with schedules from the caller.
pub fn simulate_with(
    ranks: usize,
    tuning: &Tuning,
    scenes: &[Scene],
    schedule: impl Fn(&Call, usize) -> Schedule,
) -> Result<Vec<Protocol>, String> {
    let schedules: Vec<Vec<Schedule>> =
        scenes.iter().map(|scene| (0..ranks).map(|rank| schedule(&scene.call, rank)).collect()).collect();
    let mut memory = Memory { scenes, ranks, tuning, cells: HashMap::new() };
    let mut protocols = vec![Protocol::Inline; scenes.len()];
    for channel in 0..tuning.channels {
        let (mut moves, mut phase) = (Vec::new(), 0);
        for (index, (scene, schedules)) in scenes.iter().zip(&schedules).enumerate() {
            let expose = |rank: usize| scene.reachable[rank] && schedules[rank].protocol == Protocol::Direct;
            let exposes = match (0..ranks).filter(|rank| expose(*rank)).count() {
                0 => Exposed::None,
                count if count == ranks => Exposed::All,
                _ => Exposed::Some,
            };
            let (first_move, mut ends) = (moves.len(), Vec::new());
            for (rank, own) in schedules.iter().enumerate() {
                let actor = Actor { rank, channel, phase };
                let mut recorder = Recorder { scene, index, schedules, exposes, actor, moves: &mut moves };
                if channel < own.channels.into() {
                    let Ok(protocol) = own.run(channel, expose(rank), &scene.ends, &mut recorder);
                    protocols[index] = protocol;
                }
                ends.push(recorder.actor.phase);
            }
            let silent = channel == 0 && ends[0] == phase;
            if silent || ends.iter().any(|end| *end != ends[0]) {
                return Err(format!(
                    "call {index} stalls: in channel {channel} the ranks end in phases {ends:?}"
                ));
            }
            for one in &moves[first_move..] {
                one.check_lease(phase + 1..ends[0])?;
            }
            phase = ends[0];
        }
        moves.sort_by_key(|one| one.actor.phase);
        moves.iter().try_for_each(|one| memory.replay(one))?;
    }
    memory.check_outputs().map(|()| protocols)
}

/// Who made an access, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Actor {
    rank: usize,
    channel: u64,
    phase: u64,
}

impl Actor {
    fn races_with(self, other: Self) -> bool {
        self.channel != other.channel || self.phase == other.phase && self.rank != other.rank
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Buffer {
    Input { call: usize, rank: usize },
    Output { call: usize, rank: usize },
    Inline { from: usize, to: usize, channel: u64, half: u64 },
    Scratch { rank: usize, channel: u64, half: u64 },
}

type Address = (Buffer, u64);

/// One byte: the given byte of these ranks' inputs to a call, combined in rank order if `folded`.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Symbol {
    call: usize,
    ranks: Range<usize>,
    offset: u64,
    folded: bool,
}

struct ReduceCopy {
    actor: Actor,
    sources: Vec<Address>,
    destinations: Vec<Address>,
    len: u64,
    folds: bool,
    /// The bytes written for each byte read.
    growth: u64,
}

impl ReduceCopy {
    /// A peer's buffer may be touched only while that peer is sure to be inside the call.
    fn check_lease(&self, inside: Range<u64>) -> Result<(), String> {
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

impl Scene {
    /// Where a rank's shard starts, in a buffer of shards.
    fn shard_start(&self, rank: usize) -> u64 {
        if self.ends.is_empty() {
            rank as u64 * self.call.shard_bytes()
        } else {
            self.ends[..rank].last().map_or(0, |end| *end)
        }
    }

    fn growth(&self) -> u64 {
        1 + u64::from(self.call.widens())
    }

    /// Where a byte of a rank's input lives, and where that byte of its output does.
    fn addresses(&self, call: usize, rank: usize, offset: u64) -> [Address; 2] {
        match self.call.in_place_offsets(self.shard_start(rank)) {
            Some(starts) if self.in_place => {
                starts.map(|start| (Buffer::Output { call, rank }, start + offset))
            }
            _ => [(Buffer::Input { call, rank }, offset), (Buffer::Output { call, rank }, offset)],
        }
    }

    /// What a byte of a rank's output must come to hold. This is the definition of each collective.
    fn expected(&self, call: usize, rank: usize, ranks: usize, offset: u64) -> Symbol {
        let shard = self.call.shard_bytes();
        let offset = offset / self.growth();
        let nth = (offset / shard) as usize;
        let within = offset % shard;
        let in_own_shard = self.shard_start(rank) + within;
        let copied = |from: usize, offset| Symbol { call, ranks: from..from + 1, offset, folded: false };
        let reduced = |offset| Symbol { call, ranks: 0..ranks, offset, folded: true };
        match self.call.collective {
            Collective::AllGather | Collective::Gather => copied(nth, within),
            Collective::Broadcast => copied(self.call.root, offset),
            Collective::Scatter => copied(self.call.root, in_own_shard),
            Collective::AllToAll | Collective::AllToAllCounted => copied(nth, in_own_shard),
            Collective::ReduceScatter | Collective::ReduceScatterV => reduced(in_own_shard),
            Collective::Scan => Symbol { ranks: 0..rank + 1, ..reduced(offset) },
            Collective::ExclusiveScan => Symbol { ranks: 0..rank, ..reduced(offset) },
            _ => reduced(offset),
        }
    }
}

/// The executor that only notes one rank's reduce-copies.
struct Recorder<'a> {
    scene: &'a Scene,
    index: usize,
    schedules: &'a [Schedule],
    exposes: Exposed,
    actor: Actor,
    moves: &'a mut Vec<ReduceCopy>,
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
            Place::PeerOutput(rank, offset) => {
                addresses(rank, lent(rank).receive_spans.of(me).start + offset)[1]
            }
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

#[derive(Default)]
struct Cell {
    value: Option<Symbol>,
    writer: Option<Actor>,
    readers: Vec<Actor>,
}

struct Memory<'a> {
    scenes: &'a [Scene],
    ranks: usize,
    tuning: &'a Tuning,
    cells: HashMap<Address, Cell>,
}

impl Memory<'_> {
    fn buffer_bytes(&self, call: usize, rank: usize) -> [u64; 2] {
        let scene = &self.scenes[call];
        match scene.ends.last() {
            Some(total) => [*total, (scene.ends[rank] - scene.shard_start(rank)) * scene.growth()],
            None => scene.call.buffer_bytes(rank, self.ranks).unwrap_or_default(),
        }
    }

    /// Which byte of its rank's input an address is, and which of its output.
    fn offsets(&self, (buffer, offset): Address) -> [Option<u64>; 2] {
        let (Buffer::Input { call, rank } | Buffer::Output { call, rank }) = buffer else { return [None; 2] };
        let starts = self.scenes[call].addresses(call, rank, 0);
        let sizes = self.buffer_bytes(call, rank);
        [0, 1].map(|side| {
            offset.checked_sub(starts[side].1).filter(|at| starts[side].0 == buffer && *at < sizes[side])
        })
    }

    /// The cell at an address, which starts with an input's symbol or with nothing.
    fn cell(&mut self, (buffer, offset): Address) -> Result<&mut Cell, String> {
        let [in_input, in_output] = self.offsets((buffer, offset));
        let (is_inside, value) = match buffer {
            Buffer::Input { call, rank } | Buffer::Output { call, rank } => (
                in_input.or(in_output).is_some(),
                in_input.map(|offset| Symbol { call, ranks: rank..rank + 1, offset, folded: false }),
            ),
            Buffer::Inline { .. } => (offset < self.tuning.inline_room(), None),
            Buffer::Scratch { .. } => (offset < self.tuning.half, None),
        };
        if !is_inside {
            return Err(format!("byte {offset} is outside {buffer:?}"));
        }
        Ok(self.cells.entry((buffer, offset)).or_insert(Cell { value, ..Cell::default() }))
    }

    fn read(&mut self, actor: Actor, address: Address) -> Result<Symbol, String> {
        let cell = self.cell(address)?;
        if let Some(writer) = cell.writer.filter(|writer| writer.races_with(actor)) {
            return Err(format!("a read by {actor:?} races with a write by {writer:?} at {address:?}"));
        }
        cell.readers.push(actor);
        cell.value.clone().ok_or_else(|| format!("{actor:?} reads {address:?}, which nobody wrote"))
    }

    fn write(&mut self, actor: Actor, address: Address, value: Symbol) -> Result<(), String> {
        let is_only_input = matches!(self.offsets(address), [Some(_), None]);
        let cell = self.cell(address)?;
        if let Some(other) = cell.readers.iter().chain(&cell.writer).find(|other| other.races_with(actor)) {
            return Err(format!("a write by {actor:?} races with {other:?} at {address:?}"));
        }
        if is_only_input {
            return Err(format!("{actor:?} writes to {address:?}"));
        }
        *cell = Cell { value: Some(value), writer: Some(actor), readers: Vec::new() };
        Ok(())
    }

    fn replay(&mut self, one: &ReduceCopy) -> Result<(), String> {
        for at in 0..one.len {
            let operands =
                one.sources.iter().map(|(buffer, start)| self.read(one.actor, (*buffer, start + at)));
            let operands = operands.collect::<Result<Vec<_>, _>>()?;
            let mut result = operands.first().cloned().ok_or("a reduce-copy has no source")?;
            if one.folds {
                // The executors apply the fixed tree to a reduce-copy's sources, so those must be unrounded inputs of
                // consecutive ranks.
                let first = result.ranks.start;
                let leaf =
                    |index| Symbol { ranks: first + index..first + index + 1, folded: false, ..result };
                if operands.iter().enumerate().any(|(index, operand)| *operand != leaf(index)) {
                    return Err(format!("{:?} folds {operands:?}, which is not the fixed tree", one.actor));
                }
                let size = self.scenes[result.call].call.element_bytes();
                if at == 0 && (result.offset % size != 0 || !one.len.is_multiple_of(size)) {
                    return Err(format!("{:?} folds a part of an element", one.actor));
                }
                result = Symbol { ranks: first..first + operands.len(), folded: true, ..result };
            }
            for (buffer, start) in &one.destinations {
                for to in at * one.growth..(at + 1) * one.growth {
                    self.write(one.actor, (*buffer, start + to), result.clone())?;
                }
            }
        }
        Ok(())
    }

    fn check_outputs(&mut self) -> Result<(), String> {
        for (call, scene) in self.scenes.iter().enumerate() {
            let sizes: Vec<_> = (0..self.ranks).map(|rank| self.buffer_bytes(call, rank)[1]).collect();
            for (rank, offset) in
                sizes.into_iter().enumerate().flat_map(|(rank, size)| (0..size).map(move |at| (rank, at)))
            {
                let expected = scene.expected(call, rank, self.ranks, offset);
                let found = &self.cell(scene.addresses(call, rank, offset)[1])?.value;
                // An exclusive scan leaves the first rank's output alone.
                let is_untouched =
                    expected.ranks.is_empty() && found.as_ref().is_none_or(|found| !found.folded);
                if found.as_ref() != Some(&expected) && !is_untouched {
                    return Err(format!(
                        "byte {offset} of rank {rank}'s output holds {found:?}, not {expected:?}"
                    ));
                }
            }
        }
        Ok(())
    }
}
