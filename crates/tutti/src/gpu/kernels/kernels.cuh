// The entry points. The host compiles one at a time, chosen by a macro.
#include "protocols.cuh"

using namespace tutti;

#define TUTTI_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)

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
  __shared__ Move move;
  int owner = blockIdx.y;
  const Plan& plan = all.rank[owner].plan;
  if (threadIdx.x < gridDim.y) {
    const FusedRank& rank = all.rank[threadIdx.x];
    lend(move, plan, threadIdx.x, rank.input + rank.plan.gives.of(owner).start, rank.output + rank.plan.takes.of(owner).start);
  }
  __syncthreads();
  wait_for_stream();
  fold<Block>(move, plan.sources.count(), plan.destinations.count(), plan.gives.of(owner).len, how, blockIdx.x, gridDim.x);
}
#endif
