//! Each collective as rounds, and the pipeline that they run in.

use std::collections::VecDeque;

use super::round::{Builder, Shape, Sizes};
use super::{At, Branch, HostTopology, Message, Round, Stage, Work, scan};
use crate::{Call, Collective, Op, Reducer, Span};

/// How calls across hosts are cut up. All ranks have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkSizes {
    /// While a group's first member would receive at most so many bytes, it acts for the whole group.
    pub small: u64,
    /// The bytes of a round, unless that would make its messages short.
    pub round: u64,
    /// The bytes of a message below which it is short.
    pub message: u64,
    /// The most bytes of a round.
    pub largest_round: u64,
}

impl Default for ChunkSizes {
    fn default() -> Self {
        Self { small: 64 << 10, round: 1 << 20, message: 32 << 10, largest_round: 8 << 20 }
    }
}

/// One rank's part in a collective across hosts.
///
/// It goes in *steps*. In each, a new round takes its first stage, and every round under way takes its next.
#[derive(Debug)]
pub struct InterNodeSchedule<'a> {
    topology: &'a HostTopology,
    call: Call,
    me: usize,
    /// The shards of an uneven call's input and output, one for each rank.
    shards: Option<[&'a [Span]; 2]>,
    shape: Shape,
    sizes: Sizes,
    /// The elements of each shard that a round takes.
    stride: u64,
    rounds: u64,
    steps: u64,
    under_way: VecDeque<(u64, Round)>,
}

impl<'a> InterNodeSchedule<'a> {
    /// Plans a call whose byte counts fit. An uneven call has `shards`, in bytes. Except in an all-to-all-v, all ranks
    /// must agree on their lengths.
    pub fn new(
        topology: &'a HostTopology,
        call: &Call,
        me: usize,
        shards: Option<[&'a [Span]; 2]>,
        chunk_sizes: &ChunkSizes,
    ) -> Self {
        use Collective::*;
        let input = if call.op.is_some() { call.element_bytes() } else { 1 };
        let wide = if call.op.is_some() { input.max(call.dtype.wide().size() as u64) } else { 1 };
        let sizes = Sizes { input, wide, result: input << u8::from(call.widens()) };
        let longest = |side: usize| shards.and_then(|shards| shards[side].iter().map(|span| span.len).max());
        let bytes = match call.collective {
            ReduceScatterV => longest(0).unwrap_or(0),
            AllGatherV => longest(1).unwrap_or(0),
            _ if call.collective.shapes().is_some() => call.shard_bytes(),
            _ => 0,
        };
        let count = bytes / input;
        let widths = || topology.levels.iter().map(|level| level.width);
        let has_shards =
            call.collective.shapes().is_some_and(|sides| sides.iter().any(|side| side.shard_for_each));
        let is_whole = !has_shards && shards.is_none();

        let fan_in = widths().max().unwrap_or(1) as u64 - 1;
        let is_small = is_whole && count.saturating_mul(wide * fan_in) <= chunk_sizes.small;
        let mut parts: Vec<_> = widths().map(|width| if is_small { 1 } else { width }).collect();
        // Between the two halves of the tree, an exchange moves no more bytes than owners would, unless those are wide.
        let is_pair = topology.has_halves() && (wide == input || topology.ranks() == 2 && !call.scales());
        let exchanges = call.collective != Broadcast && is_small || call.collective == AllReduce && is_pair;
        parts.iter_mut().rev().take(exchanges.into()).for_each(|top| *top = 1);
        let shape = Shape { parts, exchanges };

        let slots = if is_whole { shape.slots() } else { topology.ranks() } as u64;
        let round = (slots * chunk_sizes.message)
            .max(chunk_sizes.round)
            .min(chunk_sizes.largest_round)
            .max(chunk_sizes.small);
        let per_slot = (round / wide / slots).max(1);
        let stride = match call.collective {
            // These need no scratch memory.
            Gather | Scatter | GatherV | ScatterV | AllToAll | AllToAllV | AllToAllCounted => u64::MAX,
            Scan | ExclusiveScan => (round / wide / u64::from(2 * scan::levels(topology.ranks()))).max(1),
            _ if is_whole => per_slot * slots,
            _ => per_slot,
        };
        let rounds = count.div_ceil(stride).max(1);
        let under_way = VecDeque::new();
        Self { topology, call: *call, me, shards, shape, sizes, stride, rounds, steps: 0, under_way }
    }

    /// The *signature barrier*: a barrier whose messages go the same ways in every call, so that they can carry its signature.
    pub fn signature_barrier(topology: &'a HostTopology, me: usize) -> Self {
        Self::new(topology, &Call::untyped(Collective::Barrier, 0), me, None, &ChunkSizes::default())
    }

    /// The most scratch buffers that any of a rank's schedules has, and the most bytes of one.
    pub fn most_scratch(topology: &HostTopology, me: usize, chunk_sizes: &ChunkSizes) -> (usize, u64) {
        use Collective::*;
        // Bytes fill a round to the brim, and a scalar adds a copy of the input. The largest elements can overfill one.
        let ops = [Reducer::Builtin { op: Op::Sum, scales: true, widens: false }, Reducer::custom("", 256).0];
        let fan_in = topology.levels.iter().map(|level| level.width as u64 - 1).max().unwrap_or(1);
        let mut most = (0, 0);
        let root = (me + 1) % topology.ranks();
        for (collective, op) in [AllReduce, Reduce, ReduceScatter, Scan, ExclusiveScan]
            .into_iter()
            .flat_map(|one| ops.map(|op| (one, op)))
        {
            for count in [chunk_sizes.small / fan_in.max(1), 1 << 32] {
                let call = Call { op: Some(op), root, ..Call::untyped(collective, count) };
                let round = InterNodeSchedule::new(topology, &call, me, None, chunk_sizes).round(0);
                most = (most.0.max(round.stages.len()), most.1.max(round.scratch));
            }
        }
        // A broadcast goes through the levels twice.
        (most.0.max(2 * topology.levels.len() + 1), most.1)
    }

    /// Whether it opens with messages that go the ways of the [signature barrier](Self::signature_barrier), and so needs none before it.
    pub fn needs_signature_barrier(&self) -> bool {
        use Collective::*;
        let is_flat = self.topology.levels.len() == 1;
        match self.call.collective {
            Broadcast | Gather | Scatter | GatherV | ScatterV | ReduceScatterV | AllGatherV | Scan
            | ExclusiveScan => false,
            AllToAllV => is_flat,
            _ => is_flat || self.shape.exchanges && self.shape.slots() == 1,
        }
    }

    /// Begins the next step, and returns whether there is one.
    pub fn advance(&mut self) -> bool {
        let step = self.steps;
        self.under_way.retain(|(number, round)| step - number < round.stages.len() as u64);
        if step < self.rounds {
            self.under_way.push_back((step, self.round(step * self.stride)));
        }
        self.steps += 1;
        !self.under_way.is_empty()
    }

    /// The stages of this step, in the order that their messages match. With each come the *scratch buffer*
    /// that its round has to itself, and the size that this must have.
    pub fn stages(&self) -> impl Iterator<Item = (&Stage, usize, u64)> + Clone {
        self.under_way.iter().map(|(number, round)| {
            let scratch_buffer = *number as usize % round.stages.len();
            (&round.stages[(self.steps - 1 - number) as usize], scratch_buffer, round.scratch)
        })
    }

    /// A rank's shard of the input or of the output, whether or not this rank has such a buffer.
    fn shard(&self, side: usize, rank: usize) -> Span {
        let len = self.call.shard_bytes();
        let has_each = self.call.collective.shapes().is_some_and(|sides| sides[side].shard_for_each);
        self.shards.map_or(Span { start: if has_each { rank as u64 * len } else { 0 }, len }, |shards| {
            shards[side][rank]
        })
    }

    /// The round that starts at element `first` of each shard.
    fn round(&self, first: u64) -> Round {
        use Collective::*;
        let (me, root) = (self.me, self.call.root);
        match self.call.collective {
            Gather | GatherV => self.direct(|to| to == root, |_| me == root),
            Scatter | ScatterV => self.direct(|_| me == root, |from| from == root),
            AllToAll | AllToAllV | AllToAllCounted => self.direct(|_| true, |_| true),
            ReduceScatter | ReduceScatterV | AllGather | AllGatherV => self.of_shards(first),
            Scan | ExclusiveScan => self.of_scan(first),
            _ => self.of_whole(first),
        }
    }

    fn builder<'b>(&'b self, offset: &'b dyn Fn(usize) -> u64) -> Builder<'b> {
        let Self { topology, me, sizes, .. } = *self;
        Builder { topology, me, shape: &self.shape, sizes, offset, round: Round::default() }
    }

    /// Where no two ranks need the same data, a detour would save nothing.
    fn direct(&self, sends_to: impl Fn(usize) -> bool, receives_from: impl Fn(usize) -> bool) -> Round {
        let (me, ranks) = (self.me, self.topology.ranks());
        let message = |side, peer| {
            let Span { start, len } = self.shard(side, peer);
            Message { peer, at: [At::Input, At::Output][side](start), len }
        };
        let peers = || (me + 1..ranks).chain(0..me);
        let (given, taken) = (message(0, me), message(1, me));
        let stage = Stage {
            sends: peers().filter(|peer| sends_to(*peer)).map(|peer| message(0, peer)).collect(),
            receives: peers().filter(|peer| receives_from(*peer)).map(|peer| message(1, peer)).collect(),
            work: sends_to(me).then_some(Work::Copy(given.at, taken.at, given.len)).into_iter().collect(),
        };
        Round { stages: vec![stage], scratch: 0 }
    }

    /// Multiplies this rank's input by its scalar if it has one, and otherwise copies it.
    fn prepare(&self, from: At, to: At, count: u64) -> Work {
        let own = || vec![Branch { ranks: self.me..self.me + 1, is_wide: false, at: from }];
        if self.call.scales() {
            Work::Reduce { branches: own(), to, count, is_result: false }
        } else {
            Work::Copy(from, to, count * self.sizes.input)
        }
    }

    /// A round of a call whose slots are slices of one shard.
    fn of_whole(&self, first: u64) -> Round {
        let (&Self { call, me, sizes, .. }, slots) = (self, self.shape.slots() as u64);
        let all = if call.collective.shapes().is_some() { call.shard_bytes() / sizes.input } else { 0 };
        let count = self.stride.min(all - first);
        let offset = |slot: usize| count.min(slot as u64 * count.div_ceil(slots));
        let slices = |start: At, size: u64| move |slot| start.plus(offset(slot) * size);
        let input = At::Input(first * sizes.input);
        let output = At::Output(first * sizes.result);
        let mut builder = self.builder(&offset);
        if call.collective == Collective::Broadcast {
            builder.work((me == call.root).then(|| self.prepare(input, output, count)));
            builder.deal(&slices(output, 1), call.root);
            builder.spread(&slices(output, 1), Some(call.root));
            return builder.round;
        }
        let mut inputs = slices(input, sizes.input);
        if call.scales() {
            let scaled = builder.allocate(count * sizes.wide);
            builder.work([self.prepare(input, scaled, count)]);
            inputs = slices(scaled, sizes.wide);
        }
        let is_rooted = call.collective == Collective::Reduce;
        let start =
            if is_rooted && me != call.root { builder.allocate(count * sizes.result) } else { output };
        let results = slices(start, sizes.result);
        builder.climb(&inputs, call.scales(), &results);
        // A signature barrier ends only when every rank has heard from the top.
        if is_rooted && !self.shape.exchanges {
            builder.collect(&results, call.root);
        } else {
            builder.spread(&results, None);
        }
        builder.round
    }

    fn of_scan(&self, first: u64) -> Round {
        let Self { call, me, sizes, .. } = *self;
        let count = self.stride.min(call.count - first);
        let mut builder = self.builder(&|_| 0);
        let mut own =
            Branch { ranks: me..me + 1, is_wide: call.scales(), at: At::Input(first * sizes.input) };
        if call.scales() {
            let input = std::mem::replace(&mut own.at, builder.allocate(count * sizes.wide));
            builder.work([self.prepare(input, own.at, count)]);
        }
        builder.scan(
            own,
            At::Output(first * sizes.result),
            count,
            call.collective == Collective::ExclusiveScan,
        );
        builder.round
    }

    /// A round of a call with a slot for each rank's shard.
    fn of_shards(&self, first: u64) -> Round {
        let Self { topology, call, me, sizes, .. } = *self;
        let side = usize::from(call.op.is_none());
        let skipped = first * sizes.input;
        let mut slots = vec![Span { start: 0, len: 0 }; self.shape.slots()];
        for rank in 0..topology.ranks() {
            slots[self.shape.slot_of(topology, rank)] =
                self.shard(side, rank).part(skipped, self.stride * sizes.input);
        }
        let mut offsets = vec![0];
        slots.iter().for_each(|span| offsets.push(offsets[offsets.len() - 1] + span.len / sizes.input));
        let offset = |slot: usize| offsets[slot];
        let mut builder = self.builder(&offset);
        let own = self.shape.slot_of(topology, me);

        // A message of several slots needs them side by side, as they are not in the caller's buffer.
        let size = if call.scales() { sizes.wide } else { sizes.input };
        let packed = (topology.levels.len() > 1 || call.scales())
            .then(|| builder.allocate(offset(slots.len()) * size));
        let in_buffer = |slot: usize| [At::Input, At::Output][side](slots[slot].start);
        let place = |slot| packed.map_or_else(|| in_buffer(slot), |packed| packed.plus(offset(slot) * size));
        let to_copy = (0..slots.len()).filter(|slot| packed.is_some() && slots[*slot].len > 0);
        if call.op.is_some() {
            builder.work(
                to_copy.map(|slot| self.prepare(in_buffer(slot), place(slot), slots[slot].len / sizes.input)),
            );
            builder.climb(&place, call.scales(), &|_| At::Output(first * sizes.result));
        } else {
            let given = self.shard(0, me).part(skipped, self.stride);
            builder.work([Work::Copy(At::Input(given.start), place(own), given.len)]);
            builder.spread(&place, None);
            builder.work(to_copy.map(|slot| Work::Copy(place(slot), in_buffer(slot), slots[slot].len)));
        }
        builder.round
    }
}
