//! Where mailboxes and scratch lie in a job's shared memory.

use std::sync::atomic::AtomicU64;

use tutti_plan::{Signature, Tuning};

/// What one rank sends another in a round. It is one cache line, and more inline data may follow it.
#[repr(C, align(64))]
pub(super) struct Mailbox {
    /// The round that the rest belongs to. The sender stores it last.
    pub(super) flag: AtomicU64,
    pub(super) signature: Signature,
    /// The key of the sender's offer.
    pub(super) offer: u64,
    /// Inline data that fits here. In a direct call, the addresses that the sender gives and takes.
    pub(super) body: [usize; 4],
}

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) tuning: Tuning,
    ranks: usize,
    mailboxes_at: usize,
    mailbox_bytes: usize,
    scratch_at: usize,
    pub(crate) end: usize,
}

impl Layout {
    pub(crate) fn new(ranks: usize, tuning: Tuning, start: usize) -> Self {
        // Pairs of lines, since some CPUs fetch both at once.
        let mailbox_bytes = (size_of::<Mailbox>() + tuning.inline_room() as usize).next_multiple_of(128);
        let scratch_at = (start + 2 * ranks * ranks * mailbox_bytes).next_multiple_of(1 << 16);
        let end = scratch_at + 2 * ranks * tuning.half as usize;
        Self { tuning, ranks, mailboxes_at: start, mailbox_bytes, scratch_at, end }
    }

    #[inline]
    pub(super) fn mailbox(&self, from: usize, to: usize, round: u64) -> usize {
        self.mailboxes_at + ((from * self.ranks + to) * 2 + (round % 2) as usize) * self.mailbox_bytes
    }

    #[inline]
    pub(super) fn scratch(&self, rank: usize, round: u64) -> usize {
        self.scratch_at + (2 * rank + (round % 2) as usize) * self.tuning.half as usize
    }

    pub(crate) fn bytes_per_rank(&self) -> usize {
        self.end / self.ranks
    }
}
