//! The handles through which kernels use a heap.

use bytemuck::{Pod, Zeroable};
use tutti_base::op::DevicePtr;
use tutti_plan::mirrored;

/// A PE's handle on its heap, to pass to a kernel by value. There it is a `tutti::Heap`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HeapHandle {
    /// This PE's part, which opens with the offset at which allocations end. The next PE's is `stride` further on.
    pub(crate) own: DevicePtr,
    /// These, and their strides, are the communicator's. Across hosts they are this PE's own, and the strides are 0.
    pub(crate) scratch: DevicePtr,
    pub(crate) abort_flag: DevicePtr,
    pub(crate) statuses: DevicePtr,
    /// The queue to other hosts, or 0 if there are none.
    pub(crate) queue: DevicePtr,
    pub(crate) stride: usize,
    pub(crate) scratch_stride: usize,
    pub(crate) status_stride: u32,
    pub(crate) me: u8,
    pub(crate) ranks: u8,
    pub(crate) spans_gpus: bool,
    /// Its local rank.
    pub(crate) on_host: u8,
    /// Whether atomics on other PEs' parts are atomic. It is a word, so that the struct has no padding.
    pub(crate) has_atomics: u64,
}

mirrored!(struct HeapHandle as "Heap" {
    own, scratch, abort_flag, statuses,
    queue,
    stride, scratch_stride, status_stride, me, ranks, spans_gpus as reach,
    on_host, has_atomics,
});

/// A PE's handle on a team, to pass to a kernel by value. There it is a `tutti::Team`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TeamHandle {
    pub(crate) heap: HeapHandle,
    /// That of the first member on this host, or 0 if kernels cannot call on it. The others there follow, `scratch_stride` apart.
    pub(crate) scratch: DevicePtr,
    /// The address of all members' scratch at once, or 0.
    pub(crate) multicast: DevicePtr,
    pub(crate) scratch_stride: usize,
    /// What other hosts know its scratch by, or 0 if all members are on this one.
    pub(crate) name: u64,
    /// The bytes that a member can push to another in one round.
    pub(crate) slot: u32,
    pub(crate) first_pe: i16,
    /// It is 0 if the members are not evenly spaced.
    pub(crate) pe_stride: i16,
    pub(crate) me: u8,
    pub(crate) members: u8,
    /// An `Algorithm` of `heap/round.cuh`.
    pub(crate) algorithm: u8,
    /// Whether the members cannot all be found by one stride in the heap.
    pub(crate) only_pushes: bool,
}

mirrored!(struct TeamHandle as "TeamState" {
    heap, scratch, multicast, scratch_stride,
    name,
    slot, first_pe, pe_stride, me, members, algorithm,
    only_pushes,
});

impl TeamHandle {
    /// A handle on no team. A kernel's call on it fails the heap's communicator.
    pub fn none(heap: HeapHandle) -> Self {
        Self {
            heap,
            scratch: DevicePtr::NULL,
            multicast: DevicePtr::NULL,
            scratch_stride: 0,
            name: 0,
            slot: 0,
            first_pe: 0,
            pe_stride: 1,
            me: 0,
            members: 0,
            algorithm: 0,
            only_pushes: false,
        }
    }
}

/// How the host can revoke a launch of `kernels/heap.cuh`: see `heap/incoming.rs`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Revocable {
    /// A word that the host sets to revoke it, and a [`BlockState`] for each block. They lie in pinned memory.
    pub(crate) revoked: DevicePtr,
    pub(crate) states: DevicePtr,
    /// The elements of each block.
    pub(crate) share: usize,
}

impl Revocable {
    pub(crate) const NEVER: Self = Self { revoked: DevicePtr::NULL, states: DevicePtr::NULL, share: 0 };
}

mirrored!(struct Revocable { revoked, states, share });

#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum BlockState {
    Queued,
    Started,
    Done,
    Skipped,
}

mirrored!(
    enum BlockState {
        Queued,
        Started,
        Done,
        Skipped,
    }
);

/// What a kernel asks of a PE on another host.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RemoteCall {
    /// The name of a team's scratch, or 0 for the heap, and the offset there of the first element.
    pub(crate) part: u64,
    pub(crate) offset: usize,
    pub(crate) stride: isize,
    pub(crate) count: usize,
    pub(crate) operand: u64,
    pub(crate) expected: u64,
    pub(crate) element_bytes: u32,
    pub(crate) pe: u32,
    /// An `AtomicKind`, or one of the two below.
    pub(crate) kind: i64,
}

impl RemoteCall {
    pub(crate) const PUT: i64 = -1;
    pub(crate) const GET: i64 = -2;
}

mirrored!(struct RemoteCall { part, offset, stride, count, operand, expected, element_bytes, pe, kind });
