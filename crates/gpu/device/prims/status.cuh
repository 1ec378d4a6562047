// The memory in which kernels tell the host of waits and faults. Mirrors of the control crate's types, which document
// the fields.
#pragma once
#include "arch/gpu.cuh"

namespace tutti {

struct Signature {
  u64 word[2];
};

struct AbortFlag {
  u64 stop_from;
  u32 gpu_fault;
};

struct WaitRecord {
  u64 call;
  u32 peer, ended;
};

enum class FaultKind : u32 {
  None,
  Mismatch,
  Gone,
  Overlap,
  Closed,
  UnequalSend,
  UnequalReceive,
  InputOverflow,
  OutputOverflow,
  Message,
  // Those of a heap.
  OutsideHeap,
  Misaligned,
  BadPe,
  BadTeam,
  BadRoot,
  BadOperator,
  BuffersOverlap,
  TeamIsBusy,
  TeamMismatch,
  UnlikeRoutes,
  UnevenTeam,
  NoAtomics,
};

struct Fault {
  FaultKind kind;
  u32 peer;
  u64 call;
  Signature signatures[128];
};

struct GpuStatus {
  u32 gone, doorbell;
  u64 fell_back;
  WaitRecord polling, paused;
  Fault fault;
};

// The states of the word that opens each rank's scratch.
enum class Condition : u32 { Working, Failed, Closed };

struct ScratchHead {
  Condition condition;
  // Claimed by the one thread that writes this rank's Fault.
  u32 reported;
  // Counts the blocks that have left a launch of transfers, and in its upper half those that paused.
  u32 leavers;
  // Set once a graph's buffer is other memory than the peers have mapped. The rank then exposes no pointers.
  u32 has_stale_mapping;
};

}  // namespace tutti
