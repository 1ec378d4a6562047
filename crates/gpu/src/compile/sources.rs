//! The device code, by the names that it includes.

macro_rules! sources {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../device/", $name)))),*] };
}

/// A name and a text.
pub(super) type Source<'a> = (&'a str, &'a str);

/// What `tutti.cuh` leaves out of the library, since it is only for NVIDIA's GPUs.
pub(super) const OTHER_ARCHS: &[Source<'_>] = sources!("arch/gpu.cuh", "arch/amdgcn.cuh");

/// What all kernels are built on, users' too. Each comes after those that it includes.
pub(super) const LIBRARY: &[Source<'_>] = sources!(
    "arch/types.cuh",
    "arch/nvidia.cuh",
    "arch/nvswitch.cuh",
    "prims/span.cuh",
    "prims/status.cuh",
    "prims/wait.cuh",
    "prims/packet.cuh",
    "prims/scope.cuh",
    "prims/access.cuh",
    "prims/copy.cuh",
    "prims/formats.cuh",
    "prims/tree.cuh",
    "prims/reduce.cuh",
    "prims/multicast.cuh"
);

/// The rest of `tutti.cuh`, in the same order.
pub(super) const HEAP: &[Source<'_>] = sources!(
    "heap/remote.cuh",
    "heap/heap.cuh",
    "heap/reduce.cuh",
    "heap/round.cuh",
    "heap/run.cuh",
    "heap/team.cuh"
);

/// The protocols of a communicator's calls.
pub(super) const COMM: &[Source<'_>] = sources!(
    "comm/calls.cuh",
    "comm/channel.cuh",
    "comm/common.cuh",
    "comm/connection.cuh",
    "comm/convert.cuh",
    "comm/custom.cuh",
    "comm/device_op.cuh",
    "comm/eager.cuh",
    "comm/failure.cuh",
    "comm/inline.cuh",
    "comm/multicast.cuh",
    "comm/p2p.cuh",
    "comm/plan.cuh",
    "comm/reduce_copy.cuh",
    "comm/rounds.cuh",
    "comm/small.cuh",
    "comm/steps.cuh",
    "comm/transfers.cuh",
    "comm/work.cuh",
    "shared_gpu/arrival_barrier.cuh",
    "shared_gpu/doorbell.cuh",
    "shared_gpu/split_launch.cuh"
);

pub(super) const COMM_KERNELS: &[Source<'_>] = sources!("kernels/comm.cuh");
pub(super) const CUSTOM_KERNEL: &[Source<'_>] = sources!("kernels/custom.cuh");
pub(super) const HEAP_KERNELS: &[Source<'_>] = sources!("kernels/heap.cuh");
pub(super) const PROBE_KERNEL: &[Source<'_>] = sources!("kernels/probe.cuh");
pub(super) const ORDERING_PROBE_KERNEL: &[Source<'_>] = sources!("kernels/ordering_probe.cuh");
pub(super) const PROXY_KERNEL: &[Source<'_>] = sources!("kernels/proxy.cuh");
pub(super) const MULTICAST_PROBE_KERNEL: &[Source<'_>] = sources!("kernels/multicast_probe.cuh");
pub(super) const ALIAS_CHECK_KERNEL: &[Source<'_>] = sources!("kernels/alias_check.cuh");
