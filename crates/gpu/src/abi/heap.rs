//! The handles through which kernels use a heap.

use tutti_base::op::DevicePtr;
use tutti_plan::mirrored;

/// A PE's handle on its heap, to pass to a kernel by value. There it is a `tutti::Heap`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HeapHandle {
    /// This PE's part, which opens with the offset at which allocations end. The next PE's is `stride` further on.
    pub(crate) own: DevicePtr,
    /// These, and their strides, are the communicator's. Across hosts the strides are 0, so a PE finds only its own.
    pub(crate) scratch: DevicePtr,
    pub(crate) abort_flag: DevicePtr,
    pub(crate) statuses: DevicePtr,
    pub(crate) stride: usize,
    pub(crate) scratch_stride: usize,
    pub(crate) status_stride: u32,
    pub(crate) me: u8,
    pub(crate) ranks: u8,
    pub(crate) spans_gpus: bool,
    pub(crate) spans_hosts: bool,
    /// Whether atomics on other PEs' parts are atomic. It is a word, so that the struct has no padding.
    pub(crate) has_atomics: u64,
}

mirrored!(struct HeapHandle as "Heap" {
    own, scratch, abort_flag, statuses, stride, scratch_stride, status_stride, me, ranks, spans_gpus as reach,
    spans_hosts, has_atomics,
});

/// A PE's handle on a team, to pass to a kernel by value. There it is a `tutti::Team`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TeamHandle {
    pub(crate) heap: HeapHandle,
    /// The first member's, or 0 if kernels cannot call on it. The others follow, `scratch_stride` apart.
    pub(crate) scratch: DevicePtr,
    /// The address of all members' scratch at once, or 0.
    pub(crate) multicast: DevicePtr,
    pub(crate) scratch_stride: usize,
    /// The bytes that a member can push to another in one round.
    pub(crate) slot: u32,
    pub(crate) first_pe: i16,
    /// It is 0 if the members are not evenly spaced.
    pub(crate) pe_stride: i16,
    pub(crate) me: u8,
    pub(crate) members: u8,
    /// An `Algorithm` of `heap/round.cuh`.
    pub(crate) algorithm: u8,
}

mirrored!(struct TeamHandle as "TeamState" {
    heap, scratch, multicast, scratch_stride, slot, first_pe, pe_stride, me, members, algorithm,
});

impl TeamHandle {
    /// A handle on no team. A kernel's call on it fails the heap's communicator.
    pub fn none(heap: HeapHandle) -> Self {
        Self {
            heap,
            scratch: DevicePtr::NULL,
            multicast: DevicePtr::NULL,
            scratch_stride: 0,
            slot: 0,
            first_pe: 0,
            pe_stride: 1,
            me: 0,
            members: 0,
            algorithm: 0,
        }
    }
}
