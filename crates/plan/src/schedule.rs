//! The three protocols, as steps between rounds.
//!
//! In a *round* each rank signals every peer and then waits for every peer's signal. Scratch memory has two
//! halves, which rounds use in turn: what a rank writes before a round, its peers read after that round and
//! before the next. Nobody is ever two rounds ahead, so no half is overwritten while it is read, within a call
//! or across calls. A call's first round carries its header.
//!
//! A *channel* is an independent copy of all this, with its own rounds and scratch: a thread block on a GPU. Channels
//! take turns at the *chunks* of each reduce-copy. `inline.cuh` and `steps.cuh` follow the same steps.

use std::iter::once;

use crate::plan::Slot;
use crate::tuning::PACKET_DATA;
use crate::{Call, Collective, Division, Plan, Protocol, Shots, Span, Tuning};

/// Where a reduce-copy reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// An offset in this rank's input.
    Input(u64),
    /// An offset in this rank's output.
    Output(u64),
    /// An offset in the span that a peer sends to this rank's reduce-copy.
    PeerInput(usize, u64),
    /// An offset in the span that a peer receives from this rank's reduce-copy.
    PeerOutput(usize, u64),
    /// The room beside the header that travels from the first rank to the second.
    Inline(usize, usize),
    /// An offset in a rank's scratch: in the next round's half if written, in the last round's if read.
    Scratch(usize, u64),
}

/// Which ranks exposed their buffers for direct access, in their headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exposed {
    /// All did, and each can reach the others'.
    All,
    /// Some did.
    Some,
    /// None did.
    None,
}

/// What runs one channel of one rank's schedule.
pub trait Executor {
    /// Why a round failed.
    type Error;

    /// Copies `len` bytes.
    fn copy(&mut self, from: Place, to: Place, len: u64);

    /// Combines `len` bytes of the sources by the call's operator, or copies the only source if it has none.
    /// Unlike a copy, it may use peers' buffers, and a destination may be a source.
    fn reduce_copy(
        &mut self,
        sources: impl Iterator<Item = Place>,
        destinations: impl Iterator<Item = Place>,
        len: u64,
    );

    /// The call's first round, which also exchanges and compares headers.
    fn exchange_headers(&mut self) -> Result<Exposed, Self::Error>;

    /// A further round.
    fn round(&mut self) -> Result<(), Self::Error>;
}

/// A rank's plans for one call, with their protocol and their division into chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Schedule {
    /// The plan for the inline and staged protocols.
    pub plan: Plan,
    /// The plan for the direct protocol, in which no two reduce-copies share a span.
    pub direct: Plan,
    /// The bytes of a reduce-copy that one channel handles in one step.
    pub chunk: u64,
    /// The rounds that the call takes unless it goes direct or starts again.
    pub rounds: u32,
    /// The channels that take part.
    pub channels: u16,
    /// The rank that runs this.
    pub me: u8,
    /// The table's choice. Direct becomes staged unless all ranks expose their buffers.
    pub protocol: Protocol,
}

crate::mirrored!(struct Schedule { plan, direct, chunk, rounds, channels, me, protocol });

impl Schedule {
    /// Schedules a call whose byte counts fit. All ranks get the same protocol, chunk, rounds and channels.
    #[inline(always)]
    pub fn new(call: &Call, me: usize, ranks: usize, tuning: &Tuning) -> Self {
        let grain = tuning.grain_for(call);
        // Divisions would be a good part of a small call's time, and only a user's elements can need them.
        let round_down =
            |bytes: u64| if grain.is_power_of_two() { bytes & !(grain - 1) } else { bytes / grain * grain };

        let spares_root = tuning.spares_root && tuning.pushes && call.collective == Collective::Broadcast;
        let two_shots = || {
            if spares_root && ranks > 2 {
                Plan::broadcast_by_peers(call, me, ranks, grain)
            } else {
                Plan::new(call, me, ranks, Shots::Two, grain)
            }
        };
        let one_shot = Plan::new(call, me, ranks, Shots::One, grain);
        let bytes = one_shot.longest();
        let inline = |plan| (Protocol::Inline, plan, tuning.least_inline_chunk, tuning.inline_room());
        let (protocol, plan, least, most) = if tuning.inlines_in_two_shots(call, bytes, ranks) {
            inline(Plan::new(call, me, ranks, Shots::Two, PACKET_DATA))
        } else if bytes <= tuning.inline_up_to && call.can_inline() {
            inline(one_shot)
        } else {
            let plan = if spares_root && ranks == 2 {
                Plan::broadcast_by_root(call, me, grain)
            } else if bytes <= tuning.one_shot_limit(call.collective) {
                one_shot
            } else {
                two_shots()
            };
            let plan = if tuning.pushes { plan.pushing(ranks) } else { plan };
            let mut room = tuning.half / u64::from(plan.slots);
            if plan.division == Division::SkipsSource {
                room = room.min(tuning.broadcast_chunk(bytes, plan.longest()).next_multiple_of(grain));
            }
            // In place, a scan overwrites what the higher ranks read.
            let is_direct = tuning.direct
                && !call.collective.is_scan()
                && (tuning.loads_from_peers || !two_shots().reads_peers);
            let protocol = if is_direct { Protocol::Direct } else { Protocol::Staged };
            (protocol, plan, tuning.least_chunk, round_down(room >> u8::from(plan.widens)))
        };
        let longest = plan.longest().max(1);
        let (channels, chunk, chunks) = if longest <= least.min(most) {
            (1, round_down(longest + grain - 1), 1)
        } else {
            let widest =
                if protocol == Protocol::Inline { tuning.most_inline_channels } else { tuning.channels };
            let channels = longest.div_ceil(least.min(most).max(1)).min(widest);
            let chunk = longest.div_ceil(channels).next_multiple_of(grain).min(most);
            (channels, chunk, if chunk == 0 { u32::MAX.into() } else { longest.div_ceil(channels * chunk) })
        };
        let rounds = chunks + u64::from(plan.reads_peers && plan.writes_peers);
        let direct = if protocol == Protocol::Direct { two_shots() } else { plan };
        let rounds = u32::try_from(rounds).unwrap_or(u32::MAX);
        Self { plan, direct, chunk, rounds, channels: channels as u16, me: me as u8, protocol }
    }

    /// Whether the scratch is too small for the call: for one element, or for a kernel to count its rounds.
    #[inline]
    pub fn is_endless(&self) -> bool {
        self.rounds >= 1 << 28
    }

    /// Runs one channel, and returns the protocol that it took. `expose` says whether this rank's header exposes its
    /// buffers, which it may only do in a direct schedule. `ends` are those of an uneven plan's shards.
    #[inline(always)]
    pub fn run<M: Executor>(
        &self,
        channel: u64,
        expose: bool,
        ends: &[u64],
        executor: &mut M,
    ) -> Result<Protocol, M::Error> {
        if self.protocol == Protocol::Inline {
            return self.inline(channel, executor).map(|()| Protocol::Inline);
        }
        // A rank that exposes nothing knows that the call will be staged, and sends data with its header.
        if !expose {
            self.staged_step(channel, 0, ends, executor);
        }
        match executor.exchange_headers()? {
            Exposed::All => {
                self.direct_step(channel, ends, executor);
                return executor.round().map(|()| Protocol::Direct);
            }
            // The ranks that exposed have sent no data yet, so all start again.
            Exposed::Some => {
                self.staged_step(channel, 0, ends, executor);
                executor.round()?;
            }
            Exposed::None => {}
        }
        for step in 1..u64::from(self.rounds) {
            self.staged_step(channel, step, ends, executor);
            executor.round()?;
        }
        self.staged_step(channel, self.rounds.into(), ends, executor);
        Ok(Protocol::Staged)
    }

    /// The chunk of each span of the input that `channel` handles at its `turn`.
    #[inline(always)]
    fn chunk_of(&self, channel: u64, turn: u64) -> Span {
        Span { start: (turn * u64::from(self.channels) + channel) * self.chunk, len: self.chunk }
    }

    #[inline(always)]
    fn inline<M: Executor>(&self, channel: u64, executor: &mut M) -> Result<(), M::Error> {
        let (plan, me) = (&self.plan, usize::from(self.me));
        let chunk = self.chunk_of(channel, 0);
        for owner in plan.sends_to.others(me) {
            let sent = plan.send_span(owner, &[]).part(chunk.start, chunk.len);
            executor.copy(Place::Input(sent.start), Place::Inline(me, owner), sent.len);
        }
        executor.exchange_headers()?;
        self.run_reduce_copy(
            plan,
            &[],
            executor,
            chunk,
            |rank| Place::Inline(rank, me),
            |rank| Some(Place::Inline(me, rank)),
        );
        if !plan.writes_peers {
            return Ok(());
        }
        executor.round()?;
        for owner in plan.receives_from.others(me) {
            let received = plan.receive_span(owner).part(chunk.start, chunk.len);
            executor.copy(Place::Inline(owner, me), Place::Output(received.start), received.len);
        }
        Ok(())
    }

    /// One step of the pipeline: collect the results of an earlier chunk, reduce the next, and push the one after.
    #[inline(never)]
    fn staged_step<M: Executor>(&self, channel: u64, step: u64, ends: &[u64], executor: &mut M) {
        let (plan, me) = (&self.plan, usize::from(self.me));
        let scratch = |slot: Slot| Place::Scratch(slot.rank, slot.index as u64 * plan.widened(self.chunk));
        let reduce_step = u64::from(plan.reads_peers);

        if let Some(turn) = step.checked_sub(reduce_step + 1) {
            let chunk = self.chunk_of(channel, turn);
            for owner in plan.receives_from.others(me) {
                let received =
                    plan.receive_span(owner).part(plan.widened(chunk.start), plan.widened(chunk.len));
                executor.copy(
                    scratch(plan.result_slot(owner, me)),
                    Place::Output(received.start),
                    received.len,
                );
            }
        }
        if let Some(turn) = step.checked_sub(reduce_step) {
            let first_reader = plan.destinations.others(me).next();
            let result_slot = |rank| {
                (plan.pushes || Some(rank) == first_reader).then(|| scratch(plan.result_slot(me, rank)))
            };
            self.run_reduce_copy(
                plan,
                ends,
                executor,
                self.chunk_of(channel, turn),
                |rank| scratch(plan.input_slot(rank, me)),
                result_slot,
            );
        }
        let chunk = self.chunk_of(channel, step);
        for owner in plan.sends_to.others(me).take(if plan.stages_once() { 1 } else { usize::MAX }) {
            let sent = plan.send_span(owner, ends).part(chunk.start, chunk.len);
            executor.copy(Place::Input(sent.start), scratch(plan.input_slot(me, owner)), sent.len);
        }
    }

    #[inline(never)]
    fn direct_step<M: Executor>(&self, channel: u64, ends: &[u64], executor: &mut M) {
        let plan = &self.direct;
        let len = plan.longest().div_ceil(self.channels.into()).next_multiple_of(self.chunk);
        let start = channel * len;
        let to = |rank| Some(Place::PeerOutput(rank, plan.widened(start)));
        self.run_reduce_copy(
            plan,
            ends,
            executor,
            Span { start, len },
            |rank| Place::PeerInput(rank, start),
            to,
        );
    }

    /// Makes a `part` of this rank's reduce-copy, given where each peer's input is found and its output is left.
    #[inline(always)]
    fn run_reduce_copy<M: Executor>(
        &self,
        plan: &Plan,
        ends: &[u64],
        executor: &mut M,
        part: Span,
        from: impl Fn(usize) -> Place,
        to: impl Fn(usize) -> Option<Place>,
    ) {
        let me = usize::from(self.me);
        let own = plan.own_span(me, ends).part(part.start, part.len);
        let source = |rank| if rank == me { Place::Input(own.start) } else { from(rank) };
        let output = |rank| Place::Output(plan.receive_span(rank).start + plan.widened(part.start));
        if plan.concatenates {
            plan.sources
                .iter()
                .for_each(|rank| executor.reduce_copy(once(source(rank)), once(output(rank)), own.len));
        } else {
            // This rank's own output comes first, for the executor that treats it apart.
            let destinations = plan.destinations.has(me).then(|| output(me)).into_iter();
            executor.reduce_copy(
                plan.sources.iter().map(source),
                destinations.chain(plan.destinations.others(me).filter_map(to)),
                own.len,
            );
        }
    }
}
