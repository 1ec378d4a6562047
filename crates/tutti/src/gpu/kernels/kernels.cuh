// The entry points. The host compiles one at a time, chosen by a macro.
#include "inline.cuh"
#include "steps.cuh"

using namespace tutti;

#define TUTTI_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)

// Brings a kernel's argument into the constant cache, all at once and before the stream's earlier work has ended.
template <class Argument>
TUTTI_INLINE void warm(const Argument& argument, u32& sink) {
  u32 all = 0;
#pragma unroll
  for (int at = 0; at < sizeof(Argument); at += 32) all |= reinterpret_cast<const u32*>(&argument)[at / 4];
  const_cast<volatile u32&>(sink) = all;
}

TUTTI_INLINE void run(const Comm& comm, const Launch& call) {
  __shared__ Notes notes;
  Lane lane{comm, call, notes};
  warm(comm, notes.sink);
  warm(call, notes.sink);
  if (call.schedule.protocol == Protocol::Inline) run_inline(lane);
  else run_in_steps(lane);
}

template <class T>
struct ForEachRank {
  T rank[MAX_RANKS];
};

#ifdef KERNEL_RANK
// One rank's call. A block is a lane.
TUTTI_KERNEL tutti_rank(const __grid_constant__ Comm comm, const __grid_constant__ Launch call) { run(comm, call); }
#endif

#ifdef KERNEL_CREW
// The calls of several ranks on this GPU, one in each row of blocks, when other ranks are elsewhere.
TUTTI_KERNEL tutti_crew(const __grid_constant__ Comm comm, const __grid_constant__ ForEachRank<Launch> calls) {
  const Launch& call = calls.rank[blockIdx.y];
  if (blockIdx.x < call.schedule.lanes) run(comm, call);
}
#endif

#ifdef KERNEL_FUSED
// Every rank's move, one in each row of blocks. The host has met all ranks, so nothing is sent or awaited.
TUTTI_KERNEL tutti_fused(const Arithmetic how, const __grid_constant__ ForEachRank<FusedRank> all) {
  __shared__ Work work;
  int owner = blockIdx.y;
  const FusedRank& own = all.rank[owner];
  if (threadIdx.x < gridDim.y) {
    const FusedRank& rank = all.rank[threadIdx.x];
    Address given = rank.input + rank.plan.gives.of(owner).start, taken = rank.output + rank.plan.takes.of(owner).start;
    lend(work, own.plan, threadIdx.x, given, taken, own.output, Reuse::Soon);
  }
  if (threadIdx.x == 0) measure(work, own.plan, owner);
  __syncthreads();
  wait_for_stream();
  perform(work, how, blockIdx.x, gridDim.x);
}
#endif
