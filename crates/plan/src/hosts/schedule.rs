//! Each collective as rounds, and the pipeline that they run in.

use std::collections::VecDeque;
use std::sync::Arc;

use super::pairwise::Pairs;
use super::round::{Builder, Places, Shape, Sizes};
use super::{At, Buffer, HostTopology, Round, RoundCache, Stage, Work, scan};
use crate::{Call, Collective, Op, Reducer, Span};

/// How calls across hosts are cut up. All ranks have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkSizes {
    /// While a group's first member would take at most so many bytes, it acts for the whole group.
    pub small: u64,
    /// The bytes of a round, unless that would make its messages short.
    pub round: u64,
    /// The bytes of a message below which it is short.
    pub message: u64,
    /// The most bytes of a round.
    pub largest_round: u64,
    /// Among more ranks than this, a gather, a scatter or an all-to-all routes short shards through the levels.
    pub pairwise_ranks: usize,
    /// The longest such shard.
    pub routed_shard: u64,
}

impl Default for ChunkSizes {
    fn default() -> Self {
        Self {
            small: 64 << 10,
            round: 1 << 20,
            message: 32 << 10,
            largest_round: 8 << 20,
            pairwise_ranks: 64,
            routed_shard: 4 << 10,
        }
    }
}

/// What a rank knows of a call's buffers, once it has met the ranks of its host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arguments<'a> {
    /// The shards of an uneven call's input and output, one for each rank, in bytes. Both ranks of a pair must agree on their lengths.
    pub shards: Option<[&'a [Span]; 2]>,
    /// The longest of those between any two ranks of this host.
    pub longest_local: u64,
    /// Whether the host's ranks can all read each other's inputs and outputs.
    pub are_exposed: bool,
}

/// The ways that a call's data takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pattern {
    /// Through the levels, with slices of one shard as the slots.
    Whole,
    /// Through the levels, with a slot for each rank.
    Shards,
    Pairwise,
    Scan,
}

/// One rank's part in a collective across hosts. It follows a barrier among the ranks of its host.
///
/// It goes in *steps*. In each, a new round takes its first stage, and every round under way takes its next.
#[derive(Debug)]
pub struct InterNodeSchedule<'a> {
    topology: &'a HostTopology,
    call: Call,
    me: usize,
    arguments: Arguments<'a>,
    pattern: Pattern,
    is_direct: bool,
    shape: Shape,
    sizes: Sizes,
    /// The elements of each shard that a round takes.
    stride: u64,
    rounds: u64,
    steps: u64,
    first_round: Option<Arc<Round>>,
    under_way: VecDeque<(u64, Arc<Round>)>,
}

impl<'a> InterNodeSchedule<'a> {
    /// Plans a call whose byte counts fit.
    pub fn new(
        topology: &'a HostTopology,
        call: &Call,
        me: usize,
        mut arguments: Arguments<'a>,
        chunk_sizes: &ChunkSizes,
    ) -> Self {
        use Collective::*;
        let is_short =
            topology.ranks() > chunk_sizes.pairwise_ranks && call.shard_bytes() <= chunk_sizes.routed_shard;
        let is_routed = is_short && matches!(call.collective, Gather | Scatter | AllToAll | AllToAllCounted);
        let pattern = match call.collective {
            ReduceScatter | ReduceScatterV | AllGather | AllGatherV => Pattern::Shards,
            _ if is_routed => Pattern::Shards,
            Gather | Scatter | AllToAll | AllToAllCounted | GatherV | ScatterV | AllToAllV => {
                Pattern::Pairwise
            }
            Scan | ExclusiveScan => Pattern::Scan,
            _ => Pattern::Whole,
        };
        let input = if call.op.is_some() { call.element_bytes() } else { 1 };
        let widens = call.op.is_some() && call.has_wide_partials();
        let wide = if widens { input.max(call.dtype.wide().size() as u64) } else { input };
        let sizes = Sizes { input, wide, result: input << u8::from(call.widens()) };
        let longest = |side: &[Span]| side.iter().map(|span| span.len).max().unwrap_or(0);
        let bytes = match arguments.shards {
            Some([sent, received]) => longest(sent).max(longest(received)).max(arguments.longest_local),
            None if call.collective.shapes().is_some() => call.shard_bytes(),
            None => 0,
        };
        if arguments.shards.is_none() {
            arguments.longest_local = bytes;
        }
        let count = bytes / input;

        let widths = || topology.levels.iter().map(|level| level.width);
        let fan_in = widths().max().unwrap_or(1) as u64 - 1;
        let is_small = pattern == Pattern::Whole && count.saturating_mul(wide * fan_in) <= chunk_sizes.small;
        let mut parts: Vec<_> = widths().map(|width| if is_small { 1 } else { width }).collect();
        // Between the two halves of the tree, an exchange moves no more bytes than owners would, unless those are wide.
        let is_pair = topology.has_halves() && (wide == input || topology.ranks() == 2 && !call.scales());
        let exchanges = call.collective != Broadcast && is_small || call.collective == AllReduce && is_pair;
        parts.iter_mut().rev().take(exchanges.into()).for_each(|top| *top = 1);
        let shape = Shape { parts, exchanges };

        let slots = if pattern == Pattern::Whole { shape.slots() } else { topology.ranks() } as u64;
        let round = (slots * chunk_sizes.message)
            .max(chunk_sizes.round)
            .min(chunk_sizes.largest_round)
            .max(chunk_sizes.small);
        // These make more copies, and so take less at a time.
        let elements = round / wide / if is_routed { 4 } else { 1 + u64::from(call.converts() && !is_small) };
        let stride = match (pattern, topology.levels[0].width as u64) {
            (Pattern::Whole, _) => (elements / slots).max(1) * slots,
            (Pattern::Shards, _) => elements / slots,
            (Pattern::Pairwise, 1) => u64::MAX,
            (Pattern::Pairwise, residents) => elements / residents,
            (Pattern::Scan, _) => elements / u64::from(scan::levels(topology.ranks()).pow(2)),
        };
        let can_be_direct =
            arguments.shards.is_none() && pattern != Pattern::Scan && !is_routed && !call.scales();
        Self {
            topology,
            call: *call,
            me,
            arguments,
            pattern,
            is_direct: arguments.are_exposed && can_be_direct,
            shape,
            sizes,
            stride: stride.max(1),
            rounds: count.div_ceil(stride.max(1)).max(1),
            steps: 0,
            first_round: None,
            under_way: VecDeque::new(),
        }
    }

    /// Takes its first round from `cache`, unless that depends on lengths which the call does not hold.
    #[must_use]
    pub fn cached(self, cache: &mut RoundCache) -> Self {
        let is_even = self.arguments.shards.is_none();
        Self { first_round: is_even.then(|| cache.get(&self.call, self.is_direct, || self.round(0))), ..self }
    }

    /// The *signature barrier*: a barrier whose messages go the same ways in every call, so that they can carry its signature.
    pub fn signature_barrier(topology: &'a HostTopology, me: usize) -> Self {
        Self::new(
            topology,
            &Call::untyped(Collective::Barrier, 0),
            me,
            Arguments::default(),
            &ChunkSizes::default(),
        )
    }

    /// The bytes of scratch memory that serve any schedule of any rank on the host of `me`.
    pub fn most_scratch(topology: &HostTopology, me: usize, chunk_sizes: &ChunkSizes) -> u64 {
        use Collective::*;
        // No rank owns more slots than its host's first.
        let me = topology.beside(me)[0];
        // Bytes fill a round to the brim, and the largest elements can overfill one.
        let scaled = Reducer::Builtin { op: Op::Sum, scales: true, widens: false };
        let ops = [Reducer::plain(Op::Sum), scaled, Reducer::custom("", 256).0];
        let reductions = [AllReduce, Reduce, ReduceScatter, Scan, ExclusiveScan].into_iter();
        let reductions = reductions.flat_map(|collective| ops.map(|op| (collective, Some(op))));
        let copies = [Broadcast, AllGather, Gather, Scatter, AllToAll].map(|collective| (collective, None));
        let fan_in = topology.levels.iter().map(|level| level.width as u64 - 1).max().unwrap_or(1);
        let counts = [chunk_sizes.small / fan_in.max(1), chunk_sizes.routed_shard, 1 << 32];
        let needed = |((collective, op), count)| {
            let call = Call { op, root: (me + 1) % topology.ranks(), ..Call::untyped(collective, count) };
            let round =
                InterNodeSchedule::new(topology, &call, me, Arguments::default(), chunk_sizes).round(0);
            // Narrow inputs may be staged apart from their wide results, and each allocation is padded.
            round.stages.len() as u64
                * (round.scratch + round.scratch / 8 + 4096).next_multiple_of(Self::ALIGNMENT)
        };
        reductions
            .chain(copies)
            .flat_map(|kind| counts.map(|count| (kind, count)))
            .map(needed)
            .max()
            .unwrap_or(0)
    }

    /// What scratch buffers are aligned to.
    pub const ALIGNMENT: u64 = 256;

    /// Whether a [signature barrier](Self::signature_barrier) must come first. Otherwise its own first messages include that
    /// one's, and no rank finishes before it has heard from all hosts.
    pub fn needs_signature_barrier(&self) -> bool {
        use Collective::*;
        let is_flat = self.topology.levels.len() == 2;
        match self.call.collective {
            Broadcast | Gather | Scatter | GatherV | ScatterV | ReduceScatterV | AllGatherV | Scan
            | ExclusiveScan => true,
            _ => !(is_flat || self.shape.exchanges && self.shape.slots() == 1),
        }
    }

    /// Whether peers read this rank's input or output, so that the host's ranks must end with a barrier.
    pub fn is_direct(&self) -> bool {
        self.is_direct
    }

    /// Begins the next step, and returns whether there is one.
    pub fn advance(&mut self) -> bool {
        let step = self.steps;
        self.under_way.retain(|(number, round)| step - number < round.stages.len() as u64);
        if step < self.rounds {
            let round = self.first_round.take().unwrap_or_else(|| Arc::new(self.round(step * self.stride)));
            self.under_way.push_back((step, round));
        }
        self.steps += 1;
        !self.under_way.is_empty()
    }

    /// The stages of this step, in the order that their messages match. With each comes the *scratch buffer* that its round has to
    /// itself, of so many bytes of `scratch`, and whether that is large enough.
    pub fn stages(&self, scratch: u64) -> impl Iterator<Item = (&Stage, Option<Span>)> + Clone {
        self.under_way.iter().map(move |(number, round)| {
            let buffers = round.stages.len() as u64;
            let room = scratch / buffers / Self::ALIGNMENT * Self::ALIGNMENT;
            let buffer = Span { start: number % buffers * room, len: round.scratch };
            (&round.stages[(self.steps - 1 - number) as usize], (round.scratch <= room).then_some(buffer))
        })
    }

    /// A rank's shard of the input or of the output, whether or not this rank has such a buffer.
    fn shard(&self, buffer: Buffer, rank: usize) -> Span {
        let (len, side) = (self.call.shard_bytes(), usize::from(buffer == Buffer::Output));
        let has_each = self.call.collective.shapes().is_some_and(|sides| sides[side].shard_for_each);
        let even = Span { start: if has_each { rank as u64 * len } else { 0 }, len };
        self.arguments.shards.map_or(even, |shards| shards[side][rank])
    }

    /// The round that starts at element `first` of each shard.
    fn round(&self, first: u64) -> Round {
        let Self { call, sizes, .. } = *self;
        let mut builder = self.builder(&|_| 0);
        match self.pattern {
            Pattern::Whole => return self.of_whole(first),
            Pattern::Shards => return self.of_shards(first),
            Pattern::Pairwise => builder.exchange_pairwise(Pairs {
                transfers: &|from, to| match call.collective {
                    Collective::Gather | Collective::GatherV => to == call.root,
                    Collective::Scatter | Collective::ScatterV => from == call.root,
                    _ => true,
                },
                shard: &|buffer, peer| self.shard(buffer, peer),
                part: Span { start: first, len: self.stride },
                longest_local: self.arguments.longest_local,
            }),
            Pattern::Scan => {
                let places = [Buffer::Input.at(first * sizes.input), Buffer::Output.at(first * sizes.result)];
                builder.scan(&call, places, self.stride.min(call.count - first));
            }
        }
        builder.round
    }

    fn builder<'b>(&'b self, offset: &'b dyn Fn(usize) -> u64) -> Builder<'b> {
        let Self { topology, me, sizes, is_direct, .. } = *self;
        let is_whole = self.pattern == Pattern::Whole;
        Builder {
            topology,
            me,
            shape: &self.shape,
            sizes,
            offset,
            is_whole,
            is_direct,
            round: Round::default(),
        }
    }

    /// A round of a call whose slots are slices of one shard.
    fn of_whole(&self, first: u64) -> Round {
        let (&Self { call, me, sizes, .. }, slots) = (self, self.shape.slots() as u64);
        let all = if call.collective.shapes().is_some() { call.shard_bytes() / sizes.input } else { 0 };
        let count = self.stride.min(all - first);
        // Slices start at whole vectors, unless there are too few elements for that.
        let slice = count.div_ceil(slots);
        let slice = if slice >= 1024 { slice.next_multiple_of(64) } else { slice };
        let offset = |slot: usize| count.min(slot as u64 * slice);
        let slices = |start: At, size: u64| move |slot| start.plus(offset(slot) * size);
        let (input, output) =
            (Buffer::Input.at(first * sizes.input), Buffer::Output.at(first * sizes.result));
        let outputs: Places<'_> = &slices(output, sizes.result);
        let mut builder = self.builder(&offset);
        let size = builder.size(call.scales());
        let staged = builder.allocate(u64::from(call.scales() || builder.stages()) * count * size);

        if call.collective == Collective::Broadcast {
            let data = if builder.stages() { staged } else { output };
            let places = [output].into_iter().chain(builder.stages().then_some(staged));
            builder.work(places.filter(|_| me == call.root).map(|to| Work::Copy(input, to, count)));
            builder.deal(&slices(data, 1), call.root);
            builder.spread(&slices(data, 1), Some(call.root));
            builder.spread_within_host(&slices(data, 1), (me != call.root).then_some(outputs));
            return builder.round;
        }

        let is_rooted = call.collective == Collective::Reduce;
        let has_output = !is_rooted || me == call.root;
        let results = if !builder.stages() && (!is_rooted || has_output && builder.is_alone()) {
            output
        } else if builder.stages() && !call.converts() {
            // A rank stages only the slots that it does not own.
            staged
        } else {
            builder.allocate(count * sizes.result)
        };
        let (input, staged, results) =
            (slices(input, sizes.input), slices(staged, size), slices(results, sizes.result));
        let inputs = builder.share(&input, &staged, call.scales());
        builder.climb(&inputs, &results);
        // A signature barrier ends only when every rank has heard from the top.
        if is_rooted && !self.shape.exchanges {
            builder.collect(&results, call.root);
        } else {
            builder.spread(&results, None);
        }
        builder.spread_within_host(&results, has_output.then_some(outputs));
        builder.round
    }

    /// A round of a call with a slot for each rank's shard.
    fn of_shards(&self, first: u64) -> Round {
        use Collective::*;
        let Self { topology, call, me, sizes, .. } = *self;
        let gathers = matches!(call.collective, AllGather | AllGatherV | Gather);
        let buffer = if gathers { Buffer::Output } else { Buffer::Input };
        let part =
            |buffer, rank| self.shard(buffer, rank).part(first * sizes.input, self.stride * sizes.input);
        let mut slots = vec![Span { start: 0, len: 0 }; self.shape.slots()];
        for rank in 0..topology.ranks() {
            slots[self.shape.slot_of(topology, rank)] = part(buffer, rank);
        }
        let mut offsets = vec![0];
        slots.iter().for_each(|span| offsets.push(offsets[offsets.len() - 1] + span.len / sizes.input));
        let offset = |slot: usize| offsets[slot];
        let mut builder = self.builder(&offset);
        let own = self.shape.slot_of(topology, me);

        // A message of several slots needs them side by side, as they are not in the caller's buffer.
        let packs = builder.stages()
            || call.scales()
            || call.collective.has_root()
            || gathers && topology.levels.len() > 2;
        let size = builder.size(call.scales());
        let packed = builder.allocate(u64::from(packs) * offset(slots.len()) * size);
        let in_buffer = |slot: usize| buffer.at(slots[slot].start);
        let place = |slot| if packs { packed.plus(offset(slot) * size) } else { in_buffer(slot) };
        let output = Buffer::Output.at(first * sizes.result);
        match call.collective {
            _ if gathers => {
                let given = part(Buffer::Input, me);
                builder.work([Work::Copy(Buffer::Input.at(given.start), place(own), given.len)]);
                if call.collective == Gather {
                    builder.collect(&place, call.root);
                } else {
                    builder.spread(&place, None);
                }
                let has_output = call.collective != Gather || me == call.root;
                builder.spread_within_host(&place, has_output.then_some(&in_buffer));
            }
            Scatter => {
                let given = (0..slots.len()).filter(|_| me == call.root);
                builder.work(given.map(|slot| Work::Copy(in_buffer(slot), place(slot), slots[slot].len)));
                builder.deal(&place, call.root);
                builder.work([Work::Copy(place(own), output, slots[own].len)]);
            }
            _ => {
                let inputs = builder.share(&in_buffer, &place, call.scales());
                if call.op.is_some() {
                    builder.climb(&inputs, &|_| output);
                } else {
                    builder.route(&inputs, |rank| Buffer::Output.at(part(Buffer::Output, rank).start));
                }
            }
        }
        builder.round
    }
}
