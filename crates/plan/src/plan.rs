//! Each collective as one rank's share of the reduce-copies.
//!
//! A *reduce-copy* reads a range from each of its sources, combines them by the fixed tree, and writes the result to
//! each of its destinations. Every rank *owns* one reduce-copy. A rank *sends* a span of its input to each reduce-copy that
//! reads it, and *receives* a span of its output from each reduce-copy that writes it. A reduce-copy that *concatenates* combines
//! nothing: it lays its sources side by side in its owner's output.
//!
//! The types are `repr(C)` because a plan is also a kernel's argument: `plan.cuh` mirrors them.

use std::ops::Range;

use crate::{Call, Collective};

/// Consecutive ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Ranks {
    first: u8,
    end: u8,
}

crate::mirrored!(struct Ranks { first, end });

impl Ranks {
    const fn all(ranks: usize) -> Self {
        Self { first: 0, end: ranks as u8 }
    }

    const fn only(rank: usize) -> Self {
        Self { first: rank as u8, end: rank as u8 + 1 }
    }

    /// The ranks, ascending.
    #[inline]
    pub fn iter(self) -> Range<usize> {
        self.first.into()..self.end.into()
    }

    /// Whether `rank` is one of them.
    #[inline]
    pub fn has(self, rank: usize) -> bool {
        self.iter().contains(&rank)
    }

    /// The ranks other than `me`.
    #[inline]
    pub fn others(self, me: usize) -> impl Iterator<Item = usize> + Clone {
        self.iter().filter(move |rank| *rank != me)
    }
}

/// A range of bytes in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Its first byte.
    pub start: u64,
    /// Its length.
    pub len: u64,
}

impl Span {
    /// What lies `offset` bytes into this span, and at most `len` further.
    #[inline]
    pub fn part(self, offset: u64, len: u64) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start + offset, len: len.min(self.len - offset) }
    }
}

/// One span of a buffer for each owner: `len` bytes at `owner * stride`, cut off at `total`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Spans {
    stride: u64,
    len: u64,
    total: u64,
}

crate::mirrored!(struct Spans { stride, len, total });

impl Spans {
    const fn whole(total: u64) -> Self {
        Self { stride: 0, len: total, total }
    }

    const fn slices(len: u64, total: u64) -> Self {
        Self { stride: len, len, total }
    }

    const fn doubled(self) -> Self {
        Self { stride: 2 * self.stride, len: 2 * self.len, total: 2 * self.total }
    }

    /// The span that `owner`'s reduce-copy touches.
    #[inline]
    pub fn of(&self, owner: usize) -> Span {
        Span { start: 0, len: self.total }.part(owner as u64 * self.stride, self.len)
    }
}

/// How many times data crosses between ranks on its way from an input to an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shots {
    /// Every rank reads all that it needs: the fewest rounds.
    One,
    /// Each rank makes one share of all outputs: the fewest bytes.
    Two,
}

/// How buffers are divided among the owners.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Division {
    /// Each has the span of its own number.
    #[default]
    Even,
    /// The shards that are given have `ends` of their own. Then `send_spans` only bounds their length.
    Uneven,
    /// The only source has no span, and each higher rank has the span before its own.
    SkipsSource,
}

crate::mirrored!(
    enum Division {
        Even,
        Uneven,
        SkipsSource,
    }
);

/// One rank's part in a collective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Plan {
    /// The spans of this rank's input that the reduce-copies of `sends_to` read.
    pub send_spans: Spans,
    /// The spans of this rank's output that the reduce-copies of `receives_from` write. If this rank's reduce-copy concatenates,
    /// there is one for each source.
    pub receive_spans: Spans,
    /// The owners whose reduce-copies read this rank's input.
    pub sends_to: Ranks,
    /// The owners whose reduce-copies write this rank's output.
    pub receives_from: Ranks,
    /// The ranks whose inputs this rank's reduce-copy reads, in tree order. There are none if it has no reduce-copy.
    pub sources: Ranks,
    /// The ranks whose outputs this rank's reduce-copy writes.
    pub destinations: Ranks,
    /// Whether any rank's reduce-copy reads a peer's input.
    pub reads_peers: bool,
    /// Whether any rank's reduce-copy writes a peer's output.
    pub writes_peers: bool,
    /// Whether all reduce-copies read the same span, so that one staged copy of it serves them all.
    pub sends_alike: bool,
    /// Whether the reduce-copies concatenate.
    pub concatenates: bool,
    /// Whether the reduce-copies write twice the bytes that they read.
    pub widens: bool,
    /// Which owner has which span.
    pub division: Division,
    /// Whether all that is staged lies in its reader's scratch, so that nothing is loaded over a link. Otherwise what several
    /// ranks read is staged once, in its writer's.
    pub pushes: bool,
    /// The slots that staging cuts a rank's scratch into.
    pub slots: u8,
}

/// One chunk's room in a half of a channel's scratch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Slot {
    pub(crate) rank: usize,
    pub(crate) index: usize,
}

crate::mirrored!(struct Plan {
    send_spans, receive_spans, sends_to, receives_from, sources, destinations, reads_peers, writes_peers,
    sends_alike, concatenates, widens, division, pushes, slots,
});

impl Plan {
    /// The plan of rank `me` for a call whose byte counts fit. Slices start at multiples of `grain`, a whole
    /// number of elements.
    #[inline(always)]
    pub fn new(call: &Call, me: usize, ranks: usize, shots: Shots, grain: u64) -> Self {
        use Collective::*;
        let bytes = call.shard_bytes();
        let all = Ranks::all(ranks);
        let own = Ranks::only(me);
        let root = Ranks::only(call.root);
        let at_root = |ranks| if me == call.root { ranks } else { Ranks::default() };
        let whole = Spans::whole(bytes);
        let shards = Spans::slices(bytes, bytes.wrapping_mul(ranks as u64));
        let slices = || Spans::slices(bytes.div_ceil(ranks as u64).next_multiple_of(grain), bytes);

        // Every rank reads all inputs for itself.
        let pull = Self {
            send_spans: whole,
            receive_spans: whole,
            sends_to: all,
            receives_from: own,
            sources: all,
            destinations: own,
            reads_peers: true,
            writes_peers: false,
            sends_alike: true,
            concatenates: false,
            widens: call.widens(),
            division: Division::Even,
            pushes: false,
            slots: 1,
        };
        let pull_shards = Self { send_spans: shards, sends_alike: false, ..pull };
        let from_root = |plan| Self { sends_to: at_root(all), sources: root, ..plan };
        let only_root_pulls = |plan| Self { sends_to: root, sources: at_root(all), ..plan };
        let side_by_side = |plan, receive_spans| Self { receive_spans, concatenates: true, ..plan };

        // Every rank writes its share to all outputs.
        let push = |send_spans, receive_spans| Self {
            send_spans,
            receive_spans,
            receives_from: all,
            destinations: all,
            writes_peers: true,
            ..pull_shards
        };
        let push_own = || Self { sends_to: own, sources: own, reads_peers: false, ..push(whole, shards) };
        let to_root = |plan| Self { receives_from: at_root(all), destinations: root, ..plan };

        let plan = match (call.collective, shots) {
            (AllReduce, Shots::One) => pull,
            (AllReduce, Shots::Two) => push(slices(), slices()),
            (Reduce, Shots::One) => only_root_pulls(pull),
            (Reduce, Shots::Two) => to_root(push(slices(), slices())),
            (Broadcast, Shots::One) => from_root(side_by_side(pull, whole)),
            (Broadcast, Shots::Two) => from_root(push(slices(), slices())),
            (AllGather, Shots::One) => side_by_side(pull, shards),
            (AllGather, Shots::Two) => push_own(),
            (Gather, Shots::One) => only_root_pulls(side_by_side(pull, shards)),
            (Gather, Shots::Two) => to_root(push_own()),
            (ReduceScatter, _) => pull_shards,
            (Scatter, _) => from_root(side_by_side(pull_shards, whole)),
            (ReduceScatterV, _) => Self { division: Division::Uneven, ..pull_shards },
            (AllToAll | AllToAllCounted, _) => side_by_side(pull_shards, shards),
            (Scan | ExclusiveScan, _) => {
                let skipped = u8::from(call.collective == ExclusiveScan);
                Self {
                    sends_to: Ranks { first: own.first + skipped, ..all },
                    sources: Ranks { first: 0, end: own.end - skipped },
                    ..pull
                }
            }
            (AllGatherV | AllToAllV | GatherV | ScatterV | Send | Receive | Barrier | Setup, _) => {
                Self::default()
            }
        };

        Self {
            receive_spans: if plan.widens { plan.receive_spans.doubled() } else { plan.receive_spans },
            slots: if plan.reads_peers && !plan.sends_alike { ranks as u8 } else { 1 },
            ..plan
        }
    }

    /// A broadcast in two shots whose root makes no slice, so that its link carries the message only once.
    #[inline]
    pub fn broadcast_by_peers(call: &Call, me: usize, ranks: usize, grain: u64) -> Self {
        let bytes = call.shard_bytes();
        let slices = Spans::slices(bytes.div_ceil(ranks as u64 - 1).next_multiple_of(grain), bytes);
        Self {
            send_spans: slices,
            receive_spans: slices,
            division: Division::SkipsSource,
            ..Self::new(call, me, ranks, Shots::Two, grain)
        }
    }

    /// A pair's broadcast in which the root writes both outputs, so that it reads its input only once.
    #[inline]
    pub fn broadcast_by_root(call: &Call, me: usize, grain: u64) -> Self {
        let root = Ranks::only(call.root);
        let at_root = if me == call.root { root } else { Ranks::default() };
        Self {
            sends_to: at_root,
            sources: at_root,
            receives_from: root,
            destinations: Ranks::all(2),
            reads_peers: false,
            writes_peers: true,
            sends_alike: false,
            concatenates: false,
            ..Self::new(call, me, 2, Shots::One, grain)
        }
    }

    /// The same plan, with a slot at each rank for what each peer sends, and one for each peer's result.
    #[inline]
    pub fn pushing(self, ranks: usize) -> Self {
        let kinds = u8::from(self.reads_peers) + u8::from(self.writes_peers);
        Self { pushes: true, slots: (kinds * (ranks as u8 - 1)).max(1), ..self }
    }

    /// Whether one staged copy of this rank's input serves all reduce-copies.
    #[inline]
    pub(crate) fn stages_once(&self) -> bool {
        self.sends_alike && !self.pushes
    }

    /// Where a rank stages its input for the reduce-copy of `to`.
    #[inline]
    pub(crate) fn input_slot(&self, from: usize, to: usize) -> Slot {
        if self.pushes {
            Slot { rank: to, index: place_among_peers(from, to) }
        } else if self.sends_alike {
            Slot { rank: from, index: 0 }
        } else {
            Slot { rank: to, index: from }
        }
    }

    /// Where the reduce-copy of `owner` leaves its result for `to`.
    #[inline]
    pub(crate) fn result_slot(&self, owner: usize, to: usize) -> Slot {
        if self.pushes {
            let first = if self.reads_peers { self.slots / 2 } else { 0 };
            Slot { rank: to, index: usize::from(first) + place_among_peers(owner, to) }
        } else {
            Slot { rank: owner, index: if self.slots > 1 { owner } else { 0 } }
        }
    }

    #[inline]
    fn span_of(&self, spans: &Spans, owner: usize) -> Span {
        let (skips, source) = (self.division == Division::SkipsSource, usize::from(self.sources.first));
        if skips && owner == source {
            return Span { start: 0, len: 0 };
        }
        spans.of(owner - usize::from(skips && owner > source))
    }

    /// The span of this rank's output that the reduce-copy of `owner` writes, or that its own has for that source if it
    /// concatenates.
    #[inline]
    pub fn receive_span(&self, owner: usize) -> Span {
        self.span_of(&self.receive_spans, owner)
    }

    /// The span of this rank's input that the reduce-copy of `owner` reads. An uneven plan needs the `ends` of its shards.
    #[inline]
    pub fn send_span(&self, owner: usize, ends: &[u64]) -> Span {
        if self.division != Division::Uneven {
            return self.span_of(&self.send_spans, owner);
        }
        let start = owner.checked_sub(1).map_or(0, |before| ends[before]);
        Span { start, len: ends[owner] - start }
    }

    /// The span of each source that the reduce-copy of `me`, whose plan this is, reads.
    #[inline]
    pub fn own_span(&self, me: usize, ends: &[u64]) -> Span {
        self.send_span(me, ends).part(0, if self.sources.iter().is_empty() { 0 } else { u64::MAX })
    }

    /// The bytes of output that so many bytes of a reduce-copy's sources become.
    #[inline]
    pub fn widened(&self, bytes: u64) -> u64 {
        bytes << u8::from(self.widens)
    }

    /// The length of the longest reduce-copy of any rank.
    #[inline]
    pub fn longest(&self) -> u64 {
        self.send_spans.len.min(self.send_spans.total)
    }
}

fn place_among_peers(peer: usize, of: usize) -> usize {
    if peer > of { peer - 1 } else { peer }
}
