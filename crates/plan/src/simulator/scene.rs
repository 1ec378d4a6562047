//! A call on symbols: where its bytes lie, and what its outputs must come to hold.

use std::ops::Range;

use crate::{Call, Collective};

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Buffer {
    Input { call: usize, rank: usize },
    Output { call: usize, rank: usize },
    Inline { from: usize, to: usize, channel: u64, half: u64 },
    Scratch { rank: usize, channel: u64, half: u64 },
}

pub(super) type Address = (Buffer, u64);

/// One byte: the given byte of these ranks' inputs to a call, combined in rank order if `folded`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Symbol {
    pub(super) call: usize,
    pub(super) ranks: Range<usize>,
    pub(super) offset: u64,
    pub(super) folded: bool,
}

impl Scene {
    /// Where a rank's shard starts, in a buffer of shards.
    pub(super) fn shard_start(&self, rank: usize) -> u64 {
        if self.ends.is_empty() {
            rank as u64 * self.call.shard_bytes()
        } else {
            self.ends[..rank].last().map_or(0, |end| *end)
        }
    }

    pub(super) fn growth(&self) -> u64 {
        1 + u64::from(self.call.widens())
    }

    /// Where a byte of a rank's input lives, and where that byte of its output does.
    pub(super) fn addresses(&self, call: usize, rank: usize, offset: u64) -> [Address; 2] {
        match self.call.in_place_offsets(self.shard_start(rank)) {
            Some(starts) if self.in_place => {
                starts.map(|start| (Buffer::Output { call, rank }, start + offset))
            }
            _ => [(Buffer::Input { call, rank }, offset), (Buffer::Output { call, rank }, offset)],
        }
    }

    /// What a byte of a rank's output must come to hold. This is the definition of each collective.
    pub(super) fn expected(&self, call: usize, rank: usize, ranks: usize, offset: u64) -> Symbol {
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
