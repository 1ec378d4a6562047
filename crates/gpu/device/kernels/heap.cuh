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

struct Grid {
  TUTTI_INLINE static u32 rank() { return blockIdx.x * THREADS + threadIdx.x; }
  TUTTI_INLINE static u32 size() { return gridDim.x * THREADS; }
  TUTTI_INLINE static void sync() {}
};

template <class T>
TUTTI_INLINE void copy(const RmaOp& rma_op) {
  Heap::copy_strided<Grid>(&global<T>(rma_op.to.first), &global<T>(rma_op.from.first), rma_op.to.stride,
                           rma_op.from.stride, rma_op.count);
}

// An atomic follows the stream's earlier work, and leaves the old value at `from`, unless that is 0.
template <class T>
TUTTI_INLINE void use_word(const Heap& heap, const RmaOp& rma_op) {
  if (rma_op.kind == RmaOp::WAIT)
    return void(heap.wait_until(&global<T>(rma_op.to.first), rma_op.compare, T(rma_op.operand)));
  heap.fence();
  if (rma_op.atomic == Atomic::Set && !rma_op.from.first)
    return void(global<volatile T>(rma_op.to.first) = T(rma_op.operand));
  T old = heap.atomic_at(rma_op.to.first, rma_op.atomic, T(rma_op.operand), T(rma_op.expected));
  if (rma_op.from.first) global<u64>(rma_op.from.first) = BitsOf<T>(old);
}

// A one-sided call on a stream.
extern "C" __global__ void __launch_bounds__(THREADS) tutti_kernel(const Heap heap, const RmaOp rma_op) {
  wait_for_stream();
  if (rma_op.kind == RmaOp::COPY) {
    if (rma_op.element_bytes == 1) copy<u8>(rma_op);
    if (rma_op.element_bytes == 2) copy<u16>(rma_op);
    if (rma_op.element_bytes == 4) copy<u32>(rma_op);
    if (rma_op.element_bytes == 8) copy<u64>(rma_op);
    if (rma_op.element_bytes == 16) copy<Sized<16>::Bits>(rma_op);
  } else if (threadIdx.x == 0) {
    if (rma_op.element_bytes == 4) rma_op.is_signed ? use_word<int>(heap, rma_op) : use_word<u32>(heap, rma_op);
    else rma_op.is_signed ? use_word<long long>(heap, rma_op) : use_word<u64>(heap, rma_op);
  }
}

#include "abi.cuh"
