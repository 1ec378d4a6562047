// The entry point of a kernel that is built on the device library, outside this crate: see `CustomKernel`.
#include "prims/copy.cuh"
#include "prims/packet.cuh"
#include "prims/reduce.cuh"
#include "prims/wait.cuh"
// It comes before the communicator's own code, which is not public.
#include "custom.cu"
#include "comm/rounds.cuh"

using namespace tutti;

// It mirrors the type in abi/calls.rs, which documents the fields.
struct CustomGrid {
  u32 first, blocks;
  bool is_collective;
};

// Meets the peers as any call's first channel does, so that a mismatch with any other call is found.
TUTTI_INLINE void compare_calls(Channel channel) {
  if (!enter(channel)) return;
  exchange_headers(channel, false, false);
  receive_headers(channel, false);
  if (!agree(channel)) return;
  admit_next_kernel();
  leave(channel, false);
}

extern "C" __global__ void TUTTI_LAUNCH_BOUNDS(THREADS, custom::RESIDENT_BLOCKS)
    tutti_kernel(const __grid_constant__ Comm comm, const __grid_constant__ Launch call, const CustomGrid grid,
                 const __grid_constant__ custom::Arguments arguments) {
  const Caller caller = {comm, call.number, call.schedule.me};
  const u32 block = grid.first + blockIdx.x;
  wait_for_stream();
  if (grid.is_collective && block == 0) return compare_calls({comm, call});
  if (!grid.is_collective) {
    // It waits for nobody, so the next kernel cannot keep a peer's off the GPU for long.
    admit_next_kernel();
    if (!Block::all(threadIdx.x != 0 || comm.head(caller.me).condition == Condition::Working))
      return custom::run_after_failure(arguments, block, grid.blocks);
  }
  custom::run(caller, arguments, block - grid.is_collective, grid.blocks);
}

#include "abi.cuh"
