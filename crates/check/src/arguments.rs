//! One rank's call for a case: where its buffers lie in their room, and all else that it passes.

use std::ops::Range;

use anyhow::Result;
use tutti::raw::{Call, Queue, Reduction};
use tutti::{Communicator, Group, Operator};

use crate::memory::{Buffers, Span};
use crate::tile::GUARD;
use crate::{Case, Collective, Variant};

/// The room before a buffer's first guard, for a list of counts or a scalar at an aligned address.
const NOTE_ROOM: usize = 8 * 128 + 64;

/// One rank's arguments.
#[derive(Clone)]
pub struct Arguments {
    case: Case,
    rank: usize,
    ranks: usize,
    /// The input and the output.
    pub buffers: Buffers,
    /// The elements of their shards.
    pub shards: [Vec<Range<usize>>; 2],
    counts: Vec<usize>,
    /// The list or the scalar that goes with each, in that buffer's room.
    pub notes: [Span; 2],
    scalar: u64,
    /// What [`Variant::Custom`] needs.
    pub operator: Option<Operator<f32>>,
}

/// The user's operator of [`Variant::Custom`]. No call may be in flight.
pub fn custom_sum(comm: &Communicator) -> Result<Operator<f32>> {
    const SOURCE: &str =
        "using Element = float; __device__ Element combine(Element a, Element b) { return a + b; }";
    match comm.device() {
        None => Ok(Operator::new("custom_sum", |a: f32, b| a + b)),
        // SAFETY: it only adds.
        Some(_) => Ok(unsafe { Operator::from_cuda(comm, "custom_sum", SOURCE) }?),
    }
}

fn note_room(case: &Case) -> usize {
    if case.collective == Collective::AllToAllCounted || case.variant == Variant::PremultipliedBy {
        NOTE_ROOM
    } else {
        0
    }
}

fn extents(case: &Case, shards: &[Vec<Range<usize>>; 2]) -> [usize; 2] {
    [0, 1].map(|side| {
        shards[side].iter().map(|shard| shard.end).max().unwrap_or(0) * case.dtypes()[side].size()
    })
}

impl Arguments {
    /// The room that each of a case's buffers needs, on any rank.
    pub fn room(case: &Case, ranks: usize) -> usize {
        let unlike = if case.collective.is_uneven() { ranks } else { 1 };
        let largest = (0..unlike).flat_map(|rank| extents(case, &case.shards(rank, ranks))).max();
        note_room(case) + largest.unwrap_or(0) + 2 * GUARD.len()
    }

    /// Lays a case out in its room. In place, both buffers lie in the output's.
    pub fn new(case: &Case, rank: usize, ranks: usize, room: Buffers) -> Self {
        let shards = case.shards(rank, ranks);
        let size = case.dtype.size();
        let rooms = [if case.in_place { room.output } else { room.input }, room.output];
        let extents = extents(case, &shards);
        let [input, output] = [0, 1].map(|side| {
            let is_inside = case.in_place && shards[side].len() < shards[1 - side].len();
            let start = if is_inside { shards[1 - side][rank].start * size } else { 0 };
            rooms[side].part(note_room(case) + GUARD.len() + start, extents[side])
        });
        let notes = rooms.map(|room| {
            let len = if case.collective == Collective::AllToAllCounted { 8 * ranks } else { size };
            if note_room(case) == 0 {
                room.part(0, 0)
            } else {
                room.part(room.address().addr().wrapping_neg() % 8, len)
            }
        });
        let scalar = case
            .scalars(ranks)
            .chunks(size)
            .nth(rank)
            .unwrap_or(&[])
            .iter()
            .rfold(0, |bits, byte| bits << 8 | u64::from(*byte));
        let counts = shards[0].iter().map(Range::len).collect();
        Self {
            case: *case,
            rank,
            ranks,
            buffers: Buffers { input, output },
            shards,
            counts,
            notes,
            scalar,
            operator: None,
        }
    }

    /// The same call on some elements of a single shard. Calls that cover them all give the same result as one.
    pub fn part(&self, elements: Range<usize>) -> Call<'_> {
        let (Buffers { input, output }, dtypes) = (self.buffers, self.case.dtypes());
        let [input, output] = [(input, dtypes[0].size()), (output, dtypes[1].size())]
            .map(|(span, size)| span.part((elements.start * size).min(span.len()), 0));
        self.call_on(Buffers { input, output }, elements.len())
    }

    /// The call, and the receive that goes with it if it is a send.
    pub fn calls(&self) -> (Call<'_>, Option<Call<'_>>) {
        let (Case { count, dtype, .. }, [_, from]) = (self.case, self.case.neighbours(self.rank, self.ranks));
        let receive = Call::receive(self.buffers.output.address(), count, dtype, from);
        (
            self.call_on(self.buffers, count),
            (self.case.collective == Collective::SendReceive).then_some(receive),
        )
    }

    fn call_on(&self, buffers: Buffers, count: usize) -> Call<'_> {
        let (Case { dtype, op, root, .. }, input, output) =
            (self.case, buffers.input.address(), buffers.output.address());
        let op = match (self.case.variant, &self.operator) {
            (Variant::Premultiplied, _) => Reduction::premultiplied(self.scalar),
            (Variant::PremultipliedBy, _) => Reduction::premultiplied_by(self.notes[0].address()),
            (Variant::ToF32, _) => Reduction::from(op).to_f32(),
            (Variant::Custom, operator) => {
                operator.as_ref().expect("whoever loads such a case makes its operator").into()
            }
            (Variant::Plain, _) => op.into(),
        };
        match self.case.collective {
            Collective::AllReduce => Call::all_reduce(input, output, count, dtype, op),
            Collective::Reduce => Call::reduce(input, output, count, dtype, op, root),
            Collective::Broadcast => Call::broadcast(input, output, count, dtype, root),
            Collective::ReduceScatter => Call::reduce_scatter(input, output, count, dtype, op),
            Collective::AllGather => Call::all_gather(input, output, count, dtype),
            Collective::Gather => Call::gather(input, output, count, dtype, root),
            Collective::Scatter => Call::scatter(input, output, count, dtype, root),
            Collective::AllToAll => Call::all_to_all(input, output, count, dtype),
            Collective::ReduceScatterV => Call::reduce_scatter_v(input, output, &self.counts, dtype, op),
            Collective::AllGatherV => Call::all_gather_v(input, output, &self.shards[1], dtype),
            Collective::GatherV => {
                Call::gather_v((input, self.shards[0][0].len()), output, &self.shards[1], dtype, root)
            }
            Collective::ScatterV => {
                Call::scatter_v(input, &self.shards[0], (output, self.shards[1][0].len()), dtype, root)
            }
            Collective::Scan => Call::scan(input, output, count, dtype, op),
            Collective::ExclusiveScan => Call::exclusive_scan(input, output, count, dtype, op),
            Collective::AllToAllV => {
                Call::all_to_all_v(input, &self.shards[0], output, &self.shards[1], dtype)
            }
            Collective::AllToAllCounted => Call::all_to_all_counted(
                (input, buffers.input.len() / dtype.size(), self.notes[0].address().cast()),
                (output, buffers.output.len() / dtype.size(), self.notes[1].address().cast()),
                1,
                dtype,
            ),
            Collective::SendReceive => {
                Call::send(input, count, dtype, self.case.neighbours(self.rank, self.ranks)[0])
            }
            // `HeapCall` makes the last two in its own way.
            Collective::Barrier | Collective::Put | Collective::Get => Call::barrier(),
        }
    }
}

/// Makes one thread's calls: as they are, if there is one, and otherwise in a group.
///
/// # Safety
/// As for [`Communicator::submit`].
#[inline]
pub unsafe fn submit(calls: &[(&Communicator, Call<'_>, Queue)], in_group: bool) -> tutti::Result<()> {
    // SAFETY: passed on.
    unsafe {
        if let ([(comm, call, queue)], false) = (calls, in_group) {
            return comm.submit(call, *queue);
        }
        let mut group = Group::new();
        calls.iter().try_for_each(|(comm, call, queue)| group.submit(comm, call, *queue))?;
        group.launch()
    }
}
