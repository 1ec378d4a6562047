//! The types that the host and its kernels share, and the assertions with which each kernel is compiled.

mod calls;
mod device_op;
mod heap;
mod proxy;

pub(crate) use calls::*;
pub(crate) use device_op::{Combine, DeviceOp, Format, Scalar};
pub(crate) use heap::{BlockState, RemoteCall, Revocable};
pub use heap::{HeapHandle, TeamHandle};
pub(crate) use proxy::{COMMAND_LEAVES, COMMANDS, Command, CommandKind, ProxyArgument};
use tutti_base::op::DevicePtr;
use tutti_base::op::{self, AtomicKind, Compare, RmaOp, Strided};
use tutti_control::node::{AbortFlag, Fault, FaultKind, GpuStatus, WaitRecord};
use tutti_plan::abi::Mirrored;
use tutti_plan::mirrored;
use tutti_plan::{
    Collective, DType, Division, EagerRings, Op, P2pTuning, Plan, Protocol, Ranks, Schedule, Signature, Spans,
};

/// `probe.cuh` says what the kernel does.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Probe {
    pub(crate) start: DevicePtr,
    pub(crate) stride: usize,
    pub(crate) nonce: u64,
    pub(crate) me: u16,
    pub(crate) ranks: u16,
    pub(crate) reads: u32,
}

mirrored!(struct Probe { start, stride, nonce, me, ranks, reads });

/// `ordering_probe.cuh` says what the kernel does.
#[repr(C)]
pub(crate) struct OrderingProbe {
    pub(crate) start: DevicePtr,
    pub(crate) stride: usize,
    /// How long it may wait in all.
    pub(crate) nanoseconds: u64,
    /// This rank's place among the `players` that take part, which open `ranks`.
    pub(crate) me: u32,
    pub(crate) players: u32,
    pub(crate) ranks: [u8; tutti_plan::MAX_RANKS],
}

mirrored!(struct OrderingProbe { start, stride, nanoseconds, me, players, ranks });

/// `multicast_probe.cuh` says what the kernel does.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct MulticastProbe {
    pub(crate) start: DevicePtr,
    pub(crate) multicast: DevicePtr,
    pub(crate) stride: usize,
    pub(crate) me: u16,
    pub(crate) ranks: u16,
    pub(crate) step: u32,
}

mirrored!(struct MulticastProbe { start, multicast, stride, me, ranks, step });

macro_rules! assertions {
    ($($type:ty),*) => { [$(<$type>::assertions()),*].concat() };
}

/// For `status.cuh`.
fn of_status() -> String {
    assertions!(Signature, AbortFlag, WaitRecord, FaultKind, Fault, GpuStatus, Condition, Spans)
}

/// For `calls.cuh`, and all that it includes.
pub(crate) fn of_calls() -> String {
    of_status()
        + &assertions!(
            Ranks, Division, Plan, Protocol, Schedule, P2pTuning, EagerRings, Format, Combine, Scalar,
            DeviceOp
        )
        + &assertions!(Comm, Split, Launch, FusedRank, Role, Transfer, P2pLaunch, Shifts, MulticastView)
}

pub(crate) fn of_custom() -> String {
    of_status() + &assertions!(Comm, Launch, CustomGrid)
}

pub(crate) fn of_proxy() -> String {
    of_calls() + &assertions!(ProxyArgument, CommandKind, Command)
}

/// For `tutti.cuh`, and the heap's own kernels.
pub(crate) fn of_heap() -> String {
    of_status()
        + &assertions!(
            HeapHandle,
            TeamHandle,
            RemoteCall,
            Revocable,
            BlockState,
            DType,
            Op,
            Collective,
            Compare,
            AtomicKind,
            op::Kind,
            Strided,
            RmaOp
        )
}

/// For a kernel that shares only its argument.
pub(crate) fn of_argument<T: Mirrored>() -> String {
    T::assertions()
}
