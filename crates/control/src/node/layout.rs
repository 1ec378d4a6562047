//! Where mailboxes and scratch lie in a node group's shared memory.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use super::NodeBarrier;
use tutti_plan::{Signature, Tuning};

/// What different writers keep apart by: a pair of cache lines, since some CPUs fetch both at once.
const LINES: usize = 128;

/// What a rank sends in a round: to all its peers in a collective, or to one over a connection. It is one cache line, and more
/// inline data may follow it.
#[repr(C, align(64))]
pub struct Mailbox {
    /// The round that the rest belongs to. The sender stores it last.
    pub flag: AtomicU64,
    pub signature: Signature,
    /// The key of the sender's registration.
    pub key: u64,
    /// Inline data that fits here. Otherwise the words that are named below.
    pub body: [usize; 4],
}

impl Mailbox {
    /// In a direct call, the addresses of the sender's buffers.
    pub const INPUT: usize = 0;
    pub const OUTPUT: usize = 1;
    /// In a premultiplied sum, its scalar.
    pub const SCALAR: usize = 2;

    /// Where in a mailbox `len` bytes of inline data start.
    #[inline(always)]
    pub fn inline_at(len: usize) -> usize {
        let body = std::mem::offset_of!(Self, body);
        if len <= size_of::<Self>() - body { body } else { size_of::<Self>() }
    }
}

/// What a rank tells one peer in an uneven collective, in bytes. A short shard's data follows it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ShardSlot {
    pub sends: u64,
    pub expects: u64,
}

/// Each pair of ranks has two sets of connections, since sends and receives are in no order with collectives.
#[derive(Clone, Copy)]
pub enum ConnectionSet {
    Collectives,
    Transfers,
}

/// Where a connection's parts lie, for an even round and an odd one.
#[derive(Clone, Copy)]
pub struct P2pPlaces {
    pub from_sender: [usize; 2],
    pub from_receiver: [usize; 2],
    pub slot: [usize; 2],
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub tuning: Tuning,
    ranks: usize,
    mailboxes_at: usize,
    mailbox_bytes: usize,
    scratch_at: usize,
    p2p_at: usize,
    shard_slot_bytes: usize,
    slots_at: usize,
    frames_at: usize,
    /// Across hosts: the barriers of calls on the host and on GPUs, and then each rank's scratch.
    pub(crate) barriers_at: usize,
    inter_node_at: usize,
    inter_node_scratch: usize,
    pub(crate) end: usize,
}

impl Layout {
    pub(crate) fn new(ranks: usize, tuning: Tuning, start: usize, inter_node_scratch: usize) -> Self {
        let shard_slot_bytes =
            (size_of::<ShardSlot>() + tuning.p2p.inline_up_to as usize).next_multiple_of(64);
        let room = (ranks - 1) * shard_slot_bytes.max(tuning.inline_room() as usize);
        let mailbox_bytes = (size_of::<Mailbox>() + room).next_multiple_of(LINES);
        let scratch_at = (start + 2 * ranks * mailbox_bytes).next_multiple_of(1 << 16);
        let p2p_at = scratch_at + 2 * ranks * tuning.half as usize;
        let connections = 2 * ranks * (ranks - 1);

        let slots_at = (p2p_at + connections * 4 * LINES).next_multiple_of(1 << 12);
        let frames_at = slots_at + connections * 2 * tuning.p2p.slot as usize;
        let barriers_at = (frames_at + ranks * ranks * tuning.frames as usize).next_multiple_of(LINES);
        let inter_node_at = match inter_node_scratch {
            0 => barriers_at,
            _ => (barriers_at + 2 * NodeBarrier::bytes(ranks)).next_multiple_of(1 << 12),
        };
        let end = inter_node_at + ranks * inter_node_scratch;
        Self {
            tuning,
            ranks,
            mailboxes_at: start,
            mailbox_bytes,
            scratch_at,
            p2p_at,
            shard_slot_bytes,
            slots_at,
            frames_at,
            barriers_at,
            inter_node_at,
            inter_node_scratch,
            end,
        }
    }

    /// The connection between two different ranks.
    pub fn connection(&self, set: ConnectionSet, from: usize, to: usize) -> P2pPlaces {
        let index = (set as usize * self.ranks + from) * (self.ranks - 1) + to - usize::from(to > from);
        let from_receiver = [0, 1].map(|half| self.p2p_at + (2 * index + half) * 2 * LINES);
        let slot = [0, 1].map(|half| self.slots_at + (2 * index + half) * self.tuning.p2p.slot as usize);
        P2pPlaces { from_sender: from_receiver.map(|at| at + LINES), from_receiver, slot }
    }

    /// The memory for the frames from one rank to another, or to itself.
    pub fn frames(&self, from: usize, to: usize) -> Range<usize> {
        let start = self.frames_at + (to * self.ranks + from) * self.tuning.frames as usize;
        start..start + self.tuning.frames as usize
    }

    #[inline]
    pub fn mailbox(&self, rank: usize, round: u64) -> usize {
        self.mailboxes_at + (2 * rank + (round % 2) as usize) * self.mailbox_bytes
    }

    /// The [`ShardSlot`] from one rank to another. It takes the place of inline data.
    #[inline]
    pub fn shard_slot(&self, from: usize, to: usize, round: u64) -> usize {
        self.mailbox(from, round)
            + size_of::<Mailbox>()
            + (to - usize::from(to > from)) * self.shard_slot_bytes
    }

    #[inline]
    pub fn scratch(&self, rank: usize, round: u64) -> usize {
        self.scratch_at + (2 * rank + (round % 2) as usize) * self.tuning.half as usize
    }

    /// That of the first rank, for calls across hosts. Each other rank's follows the one before.
    pub fn inter_node_scratch(&self) -> Range<usize> {
        self.inter_node_at..self.inter_node_at + self.inter_node_scratch
    }

    /// What the limit on scratch counts.
    pub fn bytes_per_rank(&self) -> usize {
        self.barriers_at / self.ranks
    }
}
