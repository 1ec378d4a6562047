// What the host passes to the kernels. Mirrors of the types in abi/calls.rs, which documents the fields.
#pragma once
#include "comm/plan.cuh"
#include "comm/device_op.cuh"
#include "prims/access.cuh"
#include "prims/packet.cuh"
#include "shared_gpu/split_launch.cuh"
#include "prims/wait.cuh"

namespace tutti {

struct Comm {
  Address scratch, abort_flag, statuses;
  u64 scratch_stride, half, p2p_slots_at;
  u32 status_stride, channels_at, headers_at, inline_at, staging_at, inline_bytes, inline_channels;
  u32 p2p_ends_at, p2p_inboxes_at, p2p_inline_channels;
  P2pTuning p2p;
  u32 rings_at, ring_packets;
  EagerRings eager;
  u8 ranks;
  MemoryScope reach;
  bool is_time_sliced;

  TUTTI_INLINE bool uses_doorbells() const { return TIME_SLICED && is_time_sliced; }
  TUTTI_INLINE Address scratch_of(int rank) const { return part_of(scratch, scratch_stride, rank); }
  TUTTI_INLINE volatile ScratchHead& head(int rank) const { return global<ScratchHead>(scratch_of(rank)); }
  TUTTI_INLINE volatile GpuStatus& status(int rank) const { return global<GpuStatus>(statuses + rank * status_stride); }
  TUTTI_INLINE int status_index(int rank) const { return rank; }
  TUTTI_INLINE volatile AbortFlag& host_abort_flag() const { return global<AbortFlag>(abort_flag); }
};

// The registration key of plain pointers, which are good in their receiver's process. A rank whose mappings are stale
// sends the second in its place, and so the call is staged. Other keys name symmetric allocations.
constexpr u64 POINTER_KEY = 1, STALE_KEY = 2;

struct Launch {
  Schedule schedule;
  Signature signature;
  DeviceOp device_op;
  Address input, output, input_base, output_base;
  u64 key, number;
  CachePolicy policy;
  bool discards;
  Split split;
  u32 first_channel;
};

struct Shifts {
  u64 input, output;
};

struct MulticastView {
  u64 shift, stride;
};

struct Aliases {
  MulticastView multicast[2];
  Shifts peers[MAX_RANKS];
};

struct FusedRank {
  Plan plan;
  Address input, output;
  u64 scalar;
  Scalar scalar_kind;
};

enum class Role : u8 { Receive, Send, Local };

struct Transfer {
  Address buffer, counts, base;
  u64 bytes, row, kind, key, number;
  u32 first_item;
  u16 channels, queued;
  u8 comm, me, peer;
  Role role;
  CachePolicy policy;
  bool discards, is_message, is_synchronous;
};

struct P2pLaunch {
  u16 first_items[16];
  u32 transfers, items;
  bool exchanges_headers;
  Split split;
  Launch header_exchange;
};

using Caller = CallerIn<const Comm&>;

// The host passes a bool for each of these.
static_assert(MemoryScope(true) == MemoryScope::System && CachePolicy(true) == CachePolicy::Never);

}  // namespace tutti
