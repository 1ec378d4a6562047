// The entry points of a communicator's calls. The host compiles one at a time, chosen by a macro.
#include "shared_gpu/arrival_barrier.cuh"
#include "comm/inline.cuh"
#include "comm/steps.cuh"
#ifdef KERNEL_P2P
#include "comm/transfers.cuh"
#endif

using namespace tutti;

#define TUTTI_KERNEL extern "C" __global__ void TUTTI_LAUNCH_BOUNDS(THREADS, WIDE ? 1 : THREADS > 256 ? 2 : 4)

// Brings a kernel's argument into the constant cache, all at once and before the stream's earlier work has ended.
template <class Argument>
TUTTI_INLINE void warm(const Argument& argument, u32& sink) {
  u32 all = 0;
#pragma unroll
  for (int at = 0; at < sizeof(Argument); at += 32) all |= reinterpret_cast<const u32*>(&argument)[at / 4];
  const_cast<volatile u32&>(sink) = all;
}

template <class T, int COUNT = MAX_RANKS>
using List = Array<T, COUNT>;

// A kernel's last argument says where the shards of an uneven plan end.
using Ends = List<u64>;

TUTTI_INLINE void run(const Comm& comm, const Launch& call, const Ends& ends, const Aliases* aliases = nullptr) {
  Channel channel{comm, call, 0, 0, Mode::HeaderExchange, ends.at};
  warm(comm, notes().sink);
  warm(call, notes().sink);
#if defined(KERNEL_INLINE) || defined(KERNEL_WIDE_INLINE)
  run_inline(channel);
#elif !CONVERTS && defined(KERNEL_COLOCATED) || defined(ELEMENT_BYTES) && !WIDE
  if (call.schedule.protocol == Protocol::Inline) run_inline(channel);
  else run_in_steps(channel, aliases);
#else
  run_in_steps(channel, aliases);
#endif
}

#define ARGUMENT const __grid_constant__

#if defined(KERNEL_INLINE) || defined(KERNEL_WIDE_INLINE)
// One rank's inline call. A block is a channel.
TUTTI_KERNEL tutti_kernel(ARGUMENT Comm comm, ARGUMENT Launch call, ARGUMENT Ends ends) {
  if (blockIdx.x >= call.first_channel) run(comm, call, ends);
}
#endif

#if defined(KERNEL_RANK) || defined(KERNEL_WIDE)
// The same in the other protocols.
TUTTI_KERNEL tutti_kernel(ARGUMENT Comm comm, ARGUMENT Launch call, ARGUMENT Ends ends, ARGUMENT Aliases aliases) {
  if (blockIdx.x >= call.first_channel)
    run(argument_after<>(comm), argument_after<Comm>(call), argument_after<Comm, Launch>(ends),
        &argument_after<Comm, Launch, Ends>(aliases));
}
#endif

#ifdef KERNEL_ARRIVAL_BARRIER
// Waits, in the first channel's place, until every peer has got to a call.
TUTTI_KERNEL tutti_kernel(ARGUMENT Comm comm, ARGUMENT Launch call) { await_arrivals({comm, call}); }
#endif

#ifdef KERNEL_COLOCATED
// The calls of several ranks on this GPU, one in each row of blocks, when other ranks are elsewhere.
TUTTI_KERNEL tutti_kernel(ARGUMENT Comm comm, ARGUMENT List<Launch> calls, ARGUMENT Ends ends) {
  const Launch& call = argument_after<Comm>(calls).at[blockIdx.y];
  if (blockIdx.x >= call.first_channel && blockIdx.x < call.schedule.channels)
    run(argument_after<>(comm), call, argument_after<Comm, List<Launch>>(ends));
}
#endif

#ifdef KERNEL_BATCH
// Inline calls that share a launch. Each row of blocks makes `count` of one rank's, in order.
TUTTI_KERNEL tutti_kernel(ARGUMENT Comm comm, ARGUMENT List<Launch, BATCH_CALLS> calls, const u32 count) {
#pragma unroll 1
  for (u32 index = blockIdx.y * count;;) {
    Channel channel{comm, calls.at[index]};
    const bool is_last = ++index == (blockIdx.y + 1) * count;
    if (blockIdx.x < channel.call.schedule.channels) run_inline(channel, is_last);
    if (is_last) return;
    __syncthreads();
  }
}
#endif

#ifdef KERNEL_FUSED
// Every rank's reduce-copy, one in each row of blocks. The host has met all ranks, so nothing is sent or awaited.
TUTTI_KERNEL tutti_kernel(const DeviceOp how, ARGUMENT List<FusedRank> all, ARGUMENT Ends ends) {
  __shared__ Work work;
  int owner = blockIdx.y;
  const FusedRank &own = all.at[owner], &rank = all.at[threadIdx.x % MAX_RANKS];
  if (threadIdx.x < gridDim.y) {
    Address given = rank.input + rank.plan.send_span(owner, ends.at).start,
            taken = rank.output + rank.plan.receive_span(owner).start;
    lend(work, own.plan, threadIdx.x, given, taken, own.output, CachePolicy::Soon);
  }
  if (threadIdx.x == 0) measure(work, own.plan, owner, ends.at, gridDim.x);
  __syncthreads();
  wait_for_stream();
  if (CONVERTS && how.scalar != Scalar::None) {
    DeviceOp theirs = how;
    theirs.factor = rank.scalar, theirs.scalar = rank.scalar_kind;
    if (threadIdx.x < gridDim.y) scalars()[threadIdx.x] = theirs.own_scalar();
    __syncthreads();
  }
  perform(work, how);
}
#endif

#ifdef KERNEL_P2P
// Transfers of any ranks and communicators on this GPU.
TUTTI_KERNEL tutti_kernel(ARGUMENT P2pLaunch launch, ARGUMENT List<Comm, MOST_COMMS> comms,
                          ARGUMENT List<Transfer, MOST_TRANSFERS> transfers) {
  __shared__ u32 sink;
  warm(comms.at[0], sink);
  if (launch.exchanges_headers && blockIdx.x == 0) warm(launch.header_exchange, sink);
  Transfers{launch, comms.at, argument_after<P2pLaunch, List<Comm, MOST_COMMS>>(transfers).at}.run();
}
#endif

#include "abi.cuh"
