//! The three protocols, as steps between rounds.
//!
//! In a *round* each rank signals every peer and then waits for every peer's signal. Scratch memory has two
//! halves, which rounds use in turn: what a rank writes before a round, its peers read after that round and
//! before the next. Nobody is ever two rounds ahead, so no half is overwritten while it is read, within a call
//! or across calls. A call's first round carries its header.
//!
//! A *lane* is an independent copy of all this, with its own rounds and scratch: a thread block on a GPU. Lanes
//! take turns at the *chunks* of each move. `inline.cuh` and `steps.cuh` follow the same steps.

use std::iter::once;

use crate::{Call, Plan, Protocol, Shots, Span, Tuning};

/// Where a move reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// An offset in this rank's input.
    Input(u64),
    /// An offset in this rank's output.
    Output(u64),
    /// An offset in the span that a peer gives to this rank's move.
    PeerInput(usize, u64),
    /// An offset in the span that a peer takes from this rank's move.
    PeerOutput(usize, u64),
    /// The room beside the header that travels from the first rank to the second.
    Inline(usize, usize),
    /// An offset in a rank's scratch: in the next round's half if written, in the last round's if read.
    Scratch(usize, u64),
}

/// Which ranks offered their buffers for direct access, in their headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offers {
    /// All did, and each can reach the others'.
    All,
    /// Some did.
    Some,
    /// None did.
    None,
}

/// What runs one lane of one rank's schedule.
pub trait Machine {
    /// Why a round failed.
    type Error;

    /// Copies `len` bytes.
    fn copy(&mut self, from: Place, to: Place, len: u64);

    /// Combines `len` bytes of the sources by the call's operator, or copies the only source if it has none.
    /// Unlike a copy, it may use peers' buffers, and a destination may be a source.
    fn fold(
        &mut self,
        sources: impl Iterator<Item = Place>,
        destinations: impl Iterator<Item = Place>,
        len: u64,
    );

    /// The call's first round, which also exchanges and compares headers.
    fn greet(&mut self) -> Result<Offers, Self::Error>;

    /// A further round.
    fn round(&mut self) -> Result<(), Self::Error>;
}

/// A rank's plans for one call, with their protocol and their division into chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Schedule {
    /// The plan for the inline and staged protocols.
    pub plan: Plan,
    /// The plan for the direct protocol, in which no two moves share a span.
    pub direct: Plan,
    /// The bytes of a move that one lane handles in one step.
    pub chunk: u64,
    /// The rounds that the call takes unless it goes direct or starts again.
    pub rounds: u32,
    /// The lanes that take part.
    pub lanes: u16,
    /// The rank that runs this.
    pub me: u8,
    /// The table's choice. Direct becomes staged unless all ranks offer their buffers.
    pub protocol: Protocol,
}

impl Schedule {
    /// Schedules a call whose byte counts fit. All ranks get the same protocol, chunk, rounds and lanes.
    #[inline(always)]
    pub fn new(call: &Call, me: usize, ranks: usize, tuning: &Tuning) -> Self {
        let grain = tuning.grain_for(call);
        // Divisions would be a good part of a small call's time, and only a user's elements can need them.
        let round_down =
            |bytes: u64| if grain.is_power_of_two() { bytes & !(grain - 1) } else { bytes / grain * grain };

        let plan_for = |shots| Plan::new(call, me, ranks, shots, grain);
        let one_shot = Plan::new(call, me, ranks, Shots::One, grain);
        let bytes = one_shot.longest();
        let (protocol, plan, least, most) = if bytes <= tuning.inline_up_to && call.can_inline() {
            (Protocol::Inline, one_shot, tuning.least_inline_chunk, tuning.inline_room())
        } else {
            let plan =
                if bytes <= tuning.one_shot_limit(call.collective) { one_shot } else { plan_for(Shots::Two) };
            let room = if plan.has_slots { tuning.half / ranks as u64 } else { tuning.half };
            let protocol = if tuning.direct { Protocol::Direct } else { Protocol::Staged };
            (protocol, plan, tuning.least_chunk, round_down(room >> u8::from(plan.widens)))
        };
        let longest = plan.longest().max(1);
        let (lanes, chunk, chunks) = if longest <= least.min(most) {
            (1, round_down(longest + grain - 1), 1)
        } else {
            let widest = if protocol == Protocol::Inline { tuning.most_inline_lanes } else { tuning.lanes };
            let lanes = longest.div_ceil(least.min(most).max(1)).min(widest);
            let chunk = longest.div_ceil(lanes).next_multiple_of(grain).min(most);
            (lanes, chunk, if chunk == 0 { u32::MAX.into() } else { longest.div_ceil(lanes * chunk) })
        };
        let rounds = chunks + u64::from(plan.reads_peers && plan.writes_peers);
        let direct = if protocol == Protocol::Direct { plan_for(Shots::Two) } else { plan };
        let rounds = u32::try_from(rounds).unwrap_or(u32::MAX);
        Self { plan, direct, chunk, rounds, lanes: lanes as u16, me: me as u8, protocol }
    }

    /// Whether the scratch is too small for the call: for one element, or for a kernel to count its rounds.
    #[inline]
    pub fn is_endless(&self) -> bool {
        self.rounds >= 1 << 28
    }

    /// Runs one lane, and returns the protocol that it took. `offer` says whether this rank's header offers its
    /// buffers, which it may only do in a direct schedule. `ends` are those of an uneven plan's pieces.
    #[inline(always)]
    pub fn run<M: Machine>(
        &self,
        lane: u64,
        offer: bool,
        ends: &[u64],
        machine: &mut M,
    ) -> Result<Protocol, M::Error> {
        if self.protocol == Protocol::Inline {
            return self.inline(lane, machine).map(|()| Protocol::Inline);
        }
        // A rank that offers nothing knows that the call will be staged, and sends data with its header.
        if !offer {
            self.staged_step(lane, 0, ends, machine);
        }
        match machine.greet()? {
            Offers::All => {
                self.direct_move(lane, ends, machine);
                return machine.round().map(|()| Protocol::Direct);
            }
            // The ranks that offered have sent no data yet, so all start again.
            Offers::Some => {
                self.staged_step(lane, 0, ends, machine);
                machine.round()?;
            }
            Offers::None => {}
        }
        for step in 1..u64::from(self.rounds) {
            self.staged_step(lane, step, ends, machine);
            machine.round()?;
        }
        self.staged_step(lane, self.rounds.into(), ends, machine);
        Ok(Protocol::Staged)
    }

    /// The chunk of each span of the input that `lane` handles at its `turn`.
    #[inline(always)]
    fn chunk_of(&self, lane: u64, turn: u64) -> Span {
        Span { start: (turn * u64::from(self.lanes) + lane) * self.chunk, len: self.chunk }
    }

    #[inline(always)]
    fn inline<M: Machine>(&self, lane: u64, machine: &mut M) -> Result<(), M::Error> {
        let (plan, me) = (&self.plan, usize::from(self.me));
        let chunk = self.chunk_of(lane, 0);
        for owner in plan.gives_to.others(me) {
            let given = plan.gives.of(owner).part(chunk.start, chunk.len);
            machine.copy(Place::Input(given.start), Place::Inline(me, owner), given.len);
        }
        machine.greet()?;
        self.make_move(plan, &[], machine, chunk, |rank| Place::Inline(rank, me), |_| None);
        Ok(())
    }

    /// One step of the pipeline: collect the results of an earlier chunk, move the next, and push the one after.
    #[inline(never)]
    fn staged_step<M: Machine>(&self, lane: u64, step: u64, ends: &[u64], machine: &mut M) {
        let (plan, me) = (&self.plan, usize::from(self.me));
        // A rank's half has a slot for each peer's gift. Its own slot holds what it shows to all.
        let slot = |host: usize, from: usize| {
            Place::Scratch(host, if plan.has_slots { from as u64 * plan.widened(self.chunk) } else { 0 })
        };
        let gift = |from, to| slot(if plan.gives_alike { from } else { to }, from);
        let move_step = u64::from(plan.reads_peers);

        if let Some(turn) = step.checked_sub(move_step + 1) {
            let chunk = self.chunk_of(lane, turn);
            for owner in plan.takes_from.others(me) {
                let taken = plan.takes.of(owner).part(plan.widened(chunk.start), plan.widened(chunk.len));
                machine.copy(slot(owner, owner), Place::Output(taken.start), taken.len);
            }
        }
        if let Some(turn) = step.checked_sub(move_step) {
            let first_taker = plan.destinations.others(me).next();
            let shown = |rank| (Some(rank) == first_taker).then(|| slot(me, me));
            self.make_move(plan, ends, machine, self.chunk_of(lane, turn), |rank| gift(rank, me), shown);
        }
        let chunk = self.chunk_of(lane, step);
        for owner in plan.gives_to.others(me).take(if plan.gives_alike { 1 } else { usize::MAX }) {
            let given = plan.given(owner, ends).part(chunk.start, chunk.len);
            machine.copy(Place::Input(given.start), gift(me, owner), given.len);
        }
    }

    #[inline(never)]
    fn direct_move<M: Machine>(&self, lane: u64, ends: &[u64], machine: &mut M) {
        let plan = &self.direct;
        let len = plan.longest().div_ceil(self.lanes.into()).next_multiple_of(self.chunk);
        let start = lane * len;
        let to = |rank| Some(Place::PeerOutput(rank, plan.widened(start)));
        self.make_move(plan, ends, machine, Span { start, len }, |rank| Place::PeerInput(rank, start), to);
    }

    /// Makes a `part` of this rank's move, given where each peer's input is found and its output is left.
    #[inline(always)]
    fn make_move<M: Machine>(
        &self,
        plan: &Plan,
        ends: &[u64],
        machine: &mut M,
        part: Span,
        from: impl Fn(usize) -> Place,
        to: impl Fn(usize) -> Option<Place>,
    ) {
        let me = usize::from(self.me);
        let own = plan.own_span(me, ends).part(part.start, part.len);
        let source = |rank| if rank == me { Place::Input(own.start) } else { from(rank) };
        let output = |rank| Place::Output(plan.takes.of(rank).start + plan.widened(part.start));
        if plan.concatenates {
            plan.sources
                .iter()
                .for_each(|rank| machine.fold(once(source(rank)), once(output(rank)), own.len));
        } else {
            // This rank's own output comes first, for the machine that treats it apart.
            let destinations = plan.destinations.has(me).then(|| output(me)).into_iter();
            machine.fold(
                plan.sources.iter().map(source),
                destinations.chain(plan.destinations.others(me).filter_map(to)),
                own.len,
            );
        }
    }
}
