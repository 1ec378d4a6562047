// Where processes are time-sliced, a call is split into launches: see shared_gpu/split_launch.rs.
//
// Only kernels that are built with TIME_SLICED can do that. In the others these are constants, and all code behind them
// is gone.
#pragma once
#include "arch/gpu.cuh"

namespace tutti {

struct Split {
  bool has_previous, has_next;

  // Whether this launch takes up a call at the wait for a signal.
  TUTTI_INLINE bool continues() const { return TIME_SLICED && has_previous; }
  // Whether it ends after its next signal.
  TUTTI_INLINE bool pauses() const { return TIME_SLICED && has_next; }
};

}  // namespace tutti
