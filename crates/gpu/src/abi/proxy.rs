//! What the proxy and its kernel tell each other.

use bytemuck::{Pod, Zeroable};
use tutti_base::op::DevicePtr;
use tutti_plan::mirrored;

/// The places in the ring of commands.
pub(crate) const COMMANDS: usize = 256;

/// Where a kernel finds its proxy kernel's memory, and what it says when it arrives.
#[repr(C)]
pub(crate) struct ProxyArgument {
    pub(crate) arrival: DevicePtr,
    pub(crate) stop: DevicePtr,
    pub(crate) progress: DevicePtr,
    pub(crate) commands: DevicePtr,
    pub(crate) claims: DevicePtr,
    /// Its local rank.
    pub(crate) me: u64,
    pub(crate) entry: u64,
    /// Its call's, for a fault's report.
    pub(crate) number: u64,
}

mirrored!(struct ProxyArgument { arrival, stop, progress, commands, claims, me, entry, number });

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

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Command {
    pub(crate) to: DevicePtr,
    /// A reduction's leaves lie here.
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
    pub(crate) unused: u64,
}

mirrored!(struct Command {
    to, from, count, to_stride, from_stride, kind, element_bytes, leaves, divisor, unused,
});
