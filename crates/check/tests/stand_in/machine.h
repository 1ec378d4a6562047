// The machine that the stand-in poses as. STAND_IN_MACHINE describes it, in words such as `gpus=4 link=pcie 0-1=nvlink`.
//
//   gpus=N              1 unless told
//   link=KIND           of all pairs: nvlink, pcie (no atomics), none, lying (stores are lost, and loads give ones), or stale (only flags arrive)
//   A-B=KIND            of one pair
//   arch=N, archG=N     of all GPUs, or of GPU G; one GPU is sm_80, and several are sm_90
//   multiprocessors=N   8 unless told
//   multicast=0, mps=0  takes that away; only several GPUs have multicast
//   virtual=0           no virtual memory management, as on some virtual GPUs
//   groups=N            the multicast objects that a GPU can be bound to at once; 16 unless told
//   leaks=0             a process must end with no handle, mapping or binding of virtual memory
//   cgroups=1           GPUs that CUDA_VISIBLE_DEVICES hides cannot be reached either
//   mib=N               all that cuMemAlloc has
//   jitter=1            streams and captures dawdle at random, so that a missing wait shows
//   destroy_waits=1     destroying an executable graph waits for the GPU's kernels, as it does for some graphs on a real one
//   holds_up=1          while a free or a load waits for the running kernels, its context takes no work, as on a real GPU
//   patience=SECONDS    how long a call may wait for running kernels; 120 unless told
//   bad_switch=TEXT     the switch drops a GPU from reductions whose instruction has this text
#pragma once
#include <string>
#include <vector>

constexpr int MOST_GPUS = 16;

enum class Link { Own, NvLink, Pcie, None, Lying, Stale };

// GPUs are numbered as in the description. Only the driver's calls see ordinals.
struct Machine {
  int gpus, multiprocessors, groups, mib, patience, arch[MOST_GPUS];
  bool has_multicast, has_mps, has_virtual_memory, has_cgroups, has_jitter, allows_leaks, destroy_waits, holds_up;
  std::string bad_switch;
  Link links[MOST_GPUS][MOST_GPUS];
  // The GPU of each ordinal.
  std::vector<int> visible;

  bool grants_access(int gpu, int peer) const { return links[gpu][peer] != Link::None; }
  // Or -1, if it is hidden.
  int ordinal_of(int gpu) const;
};

const Machine& machine();

// Ends the process. A code would not do, since Tutti rightly falls back after some.
[[noreturn]] void breach(const char* rule, const char* format, ...) __attribute__((format(printf, 2, 3)));
