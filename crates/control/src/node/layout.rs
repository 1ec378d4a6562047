//! Where mailboxes and scratch lie in a node group's shared memory.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use tutti_plan::{Signature, Tuning};

/// What one rank sends another in a round. It is one cache line, and more inline data may follow it.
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
    /// In a direct call, the addresses of the sender's send span and receive span.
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
    p2p_bytes: usize,
    slots_at: usize,
    frames_at: usize,
    pub(crate) end: usize,
}

impl Layout {
    pub(crate) fn new(ranks: usize, tuning: Tuning, start: usize) -> Self {
        // Pairs of lines, since some CPUs fetch both at once.
        let mailbox_bytes = (size_of::<Mailbox>() + tuning.inline_room() as usize).next_multiple_of(128);
        let scratch_at = (start + 2 * ranks * ranks * mailbox_bytes).next_multiple_of(1 << 16);
        let p2p_at = scratch_at + 2 * ranks * tuning.half as usize;
        let connections = 2 * ranks * (ranks - 1);
        let p2p_bytes = 2 * (256 + tuning.p2p.inline_room as usize);
        let slots_at = (p2p_at + connections * p2p_bytes).next_multiple_of(1 << 12);
        let frames_at = slots_at + connections * 2 * tuning.p2p.slot as usize;
        let end = frames_at + ranks * ranks * tuning.frames as usize;
        Self {
            tuning,
            ranks,
            mailboxes_at: start,
            mailbox_bytes,
            scratch_at,
            p2p_at,
            p2p_bytes,
            slots_at,
            frames_at,
            end,
        }
    }

    /// The connection between two different ranks.
    pub fn connection(&self, set: ConnectionSet, from: usize, to: usize) -> P2pPlaces {
        let index = (set as usize * self.ranks + from) * (self.ranks - 1) + to - usize::from(to > from);
        let from_receiver =
            [0, 1].map(|half| self.p2p_at + index * self.p2p_bytes + half * self.p2p_bytes / 2);
        let slot = [0, 1].map(|half| self.slots_at + (2 * index + half) * self.tuning.p2p.slot as usize);
        P2pPlaces { from_sender: from_receiver.map(|at| at + 128), from_receiver, slot }
    }

    /// The memory for the frames from one rank to another, or to itself.
    pub fn frames(&self, from: usize, to: usize) -> Range<usize> {
        let start = self.frames_at + (to * self.ranks + from) * self.tuning.frames as usize;
        start..start + self.tuning.frames as usize
    }

    #[inline]
    pub fn mailbox(&self, from: usize, to: usize, round: u64) -> usize {
        self.mailboxes_at + ((from * self.ranks + to) * 2 + (round % 2) as usize) * self.mailbox_bytes
    }

    #[inline]
    pub fn scratch(&self, rank: usize, round: u64) -> usize {
        self.scratch_at + (2 * rank + (round % 2) as usize) * self.tuning.half as usize
    }

    pub fn bytes_per_rank(&self) -> usize {
        self.end / self.ranks
    }
}
