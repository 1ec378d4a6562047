//! What the proxy and its kernel tell each other.

use bytemuck::{Pod, Zeroable};
use tutti_base::op::DevicePtr;
use tutti_plan::mirrored;

/// The places in the ring of commands.
pub(crate) const COMMANDS: usize = 1024;
/// The leaves of a reduction that a command holds.
pub(crate) const COMMAND_LEAVES: usize = 8;

/// Where a kernel finds its proxy kernel's memory, and what it says when it arrives.
#[repr(C)]
pub(crate) struct ProxyArgument {
    pub(crate) arrival: DevicePtr,
    /// For each block, a cache line with its progress, and one with its word for stopping.
    pub(crate) block_words: DevicePtr,
    pub(crate) commands: DevicePtr,
    pub(crate) claims: DevicePtr,
    /// Its local rank.
    pub(crate) me: u64,
    pub(crate) entry: u64,
    /// Its call's, for a fault's report.
    pub(crate) number: u64,
}

mirrored!(struct ProxyArgument { arrival, block_words, commands, claims, me, entry, number });

#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum CommandKind {
    End,
    Copy,
    StridedCopy,
    Scale,
    Reduce,
    ReduceRoot,
}

mirrored!(enum CommandKind as "Command::Kind" {
    End as END, Copy as COPY, StridedCopy as STRIDED_COPY, Scale as SCALE, Reduce as REDUCE, ReduceRoot as REDUCE_ROOT,
});

/// Work for one block.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Command {
    pub(crate) to: DevicePtr,
    /// All of a reduction's leaves lie here, if it has more than `first_leaves`.
    pub(crate) from: DevicePtr,
    /// Bytes in a plain copy, and otherwise elements.
    pub(crate) count: usize,
    pub(crate) to_stride: isize,
    pub(crate) from_stride: isize,
    pub(crate) kind: u32,
    pub(crate) element_bytes: u32,
    pub(crate) leaves: u32,
    /// The ranks of an average, and otherwise 0.
    pub(crate) divisor: u32,
    /// The elements of a reduction that other commands have before this one.
    pub(crate) skipped: usize,
    pub(crate) first_leaves: [u64; COMMAND_LEAVES],
}

mirrored!(struct Command {
    to, from, count, to_stride, from_stride, kind, element_bytes, leaves, divisor, skipped, first_leaves,
});
