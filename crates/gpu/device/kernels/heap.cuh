// The heap's own entry point, which uses the header that users' kernels do.
#include "tutti.cuh"

using namespace tutti;

// Mirrors of the types in the base crate's op/rma.rs, which documents the fields.
struct Strided {
  Address first;
  long long stride;
};

struct RmaOp {
  enum Kind : u8 { COPY, ATOMIC, WAIT };
  Strided to, from;
  u64 count, operand, expected, element_bytes;
  Atomic atomic;
  Compare compare;
  Kind kind;
  bool is_signed;
};

// Mirrors of the types in abi/heap.rs.
struct Revocable {
  Address revoked, states;
  u64 share;
};

enum class BlockState : u32 { Queued, Started, Done, Skipped };

struct Grid {
  TUTTI_INLINE static u32 rank() { return blockIdx.x * THREADS + threadIdx.x; }
  TUTTI_INLINE static u32 size() { return gridDim.x * THREADS; }
  TUTTI_INLINE static void sync() {}
};

template <class Scope, class T>
TUTTI_INLINE void copy_as(const RmaOp& rma_op) {
  Heap::copy_strided<Scope>(&global<T>(rma_op.to.first), &global<T>(rma_op.from.first), rma_op.to.stride,
                            rma_op.from.stride, rma_op.count);
}

template <class Scope>
TUTTI_INLINE void copy_elements(const RmaOp& rma_op) {
  if (rma_op.element_bytes == 1) copy_as<Scope, u8>(rma_op);
  if (rma_op.element_bytes == 2) copy_as<Scope, u16>(rma_op);
  if (rma_op.element_bytes == 4) copy_as<Scope, u32>(rma_op);
  if (rma_op.element_bytes == 8) copy_as<Scope, u64>(rma_op);
  if (rma_op.element_bytes == 16) copy_as<Scope, Sized<16>::Bits>(rma_op);
}

// An atomic follows the stream's earlier work, and leaves the old value at `from`, unless that is 0.
template <class T>
TUTTI_INLINE void use_word_as(const Heap& heap, const RmaOp& rma_op) {
  if (rma_op.kind == RmaOp::WAIT)
    return void(heap.wait_until(&global<T>(rma_op.to.first), rma_op.compare, T(rma_op.operand)));
  heap.fence();
  if (rma_op.atomic == Atomic::Set && !rma_op.from.first)
    return void(global<volatile T>(rma_op.to.first) = T(rma_op.operand));
  T old = heap.atomic_at(rma_op.to.first, rma_op.atomic, T(rma_op.operand), T(rma_op.expected));
  if (rma_op.from.first) global<u64>(rma_op.from.first) = BitsOf<T>(old);
}

TUTTI_INLINE void use_word(const Heap& heap, const RmaOp& rma_op) {
  if (threadIdx.x != 0) return;
  if (rma_op.element_bytes == 4) rma_op.is_signed ? use_word_as<int>(heap, rma_op) : use_word_as<u32>(heap, rma_op);
  else rma_op.is_signed ? use_word_as<long long>(heap, rma_op) : use_word_as<u64>(heap, rma_op);
}

// A block of one warp makes its share of a call from another host.
TUTTI_INLINE void make_share(const Heap& heap, RmaOp rma_op, u64 share) {
  if (rma_op.kind != RmaOp::COPY) return use_word(heap, rma_op);
  const u64 first = blockIdx.x * share, size = rma_op.element_bytes;
  rma_op.to.first += first * rma_op.to.stride * size, rma_op.from.first += first * rma_op.from.stride * size;
  rma_op.count = min(share, rma_op.count - first);
  if (rma_op.count > 1 && rma_op.to.stride == 1 && rma_op.from.stride == 1)
    copy_bytes<FullWarp>(rma_op.to.first, rma_op.from.first, rma_op.count * size);
  else copy_elements<FullWarp>(rma_op);
}

// The host sets `revoked` and then reads the states. So either it sees that a block has started, or the block skips its
// share.
TUTTI_INLINE void run_unless_revoked(const Heap& heap, const RmaOp& rma_op, const Revocable& revocable) {
  volatile BlockState& state = global<BlockState>(revocable.states + blockIdx.x * sizeof(BlockState));
  const bool is_first = threadIdx.x == 0;
  if (is_first) state = BlockState::Started, total_fence(MemoryScope::System);
  const bool runs = FullWarp::all(!is_first || !global<volatile u32>(revocable.revoked));
  if (runs) make_share(heap, rma_op, revocable.share);
  FullWarp::sync();
  if (is_first) fence(MemoryScope::System), state = runs ? BlockState::Done : BlockState::Skipped;
}

// A one-sided call on a stream.
extern "C" __global__ void __launch_bounds__(THREADS)
    tutti_kernel(const Heap heap, const RmaOp rma_op, const Revocable revocable) {
  wait_for_stream();
  if (revocable.states) run_unless_revoked(heap, rma_op, revocable);
  else if (rma_op.kind == RmaOp::COPY) copy_elements<Grid>(rma_op);
  else use_word(heap, rma_op);
}

#include "abi.cuh"
