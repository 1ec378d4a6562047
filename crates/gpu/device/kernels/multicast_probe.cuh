// Proves each instruction that multicast uses, on a window that nothing else does. It waits for nothing, and all ranks
// finish a step before any begins the next.
//
// 0. Each rank writes a sample of every type to its part.
// 1. It reduces those through the switch and without it, and broadcasts a token.
// 2. It checks that all tokens have come.
//
// A part opens with the verdict of the latest step, which is 0 if all was well.
#include "tutti.cuh"

using namespace tutti;

constexpr u32 SAMPLE_BYTES = 64, RESULTS_AT = 128, TOKENS_AT = 1024, SAMPLES_AT = 4096;

struct MulticastProbe {
  Address start, multicast;
  u64 stride;
  u16 me, ranks;
  u32 step;

  TUTTI_INLINE Address own() const { return start + me * stride; }

  // Floats are small whole numbers, whose sum is the same in any order.
  template <DType TYPE>
  TUTTI_INLINE void write_sample(Address to) const {
    using F = FormatOf<TYPE>;
    if (threadIdx.x >= SAMPLE_BYTES / sizeof(typename F::Word)) return;
    typename F::Wide elements[F::ELEMENTS];
    for (int element = 0; element < F::ELEMENTS; ++element) {
      u64 bits = (u64(me) << 32 | threadIdx.x * F::ELEMENTS + element + 1) * 0x9e3779b97f4a7c15;
      bits = (bits ^ bits >> 29) * 0xbf58476d1ce4e5b9;
      elements[element] = TYPE >= DType::F16 ? typename F::Wide(1 + (bits >> 60)) : typename F::Wide(bits ^ bits >> 32);
    }
    global<typename F::Word>(to + threadIdx.x * sizeof(typename F::Word)) = F::narrow(elements);
  }

  template <DType TYPE, Op OP>
  TUTTI_OUTLINE bool agrees(u32 sample_at) const {
    if constexpr (Switch<TYPE, OP>::CAN) {
      Address ordinary = own() + RESULTS_AT, switched = ordinary + SAMPLE_BYTES;
      Reduce<TYPE, OP>::template run<Block>({ordinary, start + sample_at, own() + sample_at, stride, ranks, me},
                                            SAMPLE_BYTES);
      Reduce<TYPE, OP>::template run_in_switch<Block>(switched, multicast + sample_at, SAMPLE_BYTES);
      Block::sync();
      return Block::all(threadIdx.x >= SAMPLE_BYTES ||
                        global<u8>(ordinary + threadIdx.x) == global<u8>(switched + threadIdx.x));
    }
    return false;
  }

  template <DType TYPE, Op... OPS>
  TUTTI_INLINE bool prove() const {
    constexpr u32 SAMPLE_AT = SAMPLES_AT + u32(TYPE) * SAMPLE_BYTES;
    if (step == 0) write_sample<TYPE>(own() + SAMPLE_AT);
    return step != 1 || (agrees<TYPE, OPS>(SAMPLE_AT) && ...);
  }

  // Its first word is a signalling NaN, which the switch must leave as it is.
  TUTTI_INLINE static Vector token(u32 rank) { return {0x7f800001, rank, ~rank, 1}; }

  TUTTI_INLINE bool prove_stores() const {
    if (step == 1 && threadIdx.x == 0) store_in_switch(multicast + TOKENS_AT + me * sizeof(Vector), token(me));
    if (step != 2 || threadIdx.x >= ranks) return true;
    Vector found = global<Vector>(own() + TOKENS_AT + threadIdx.x * sizeof(Vector));
    bool has_come = true;
    for (int word = 0; word < 4; ++word) has_come &= found.word[word] == token(threadIdx.x).word[word];
    return has_come;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) tutti_kernel(const MulticastProbe probe) {
  wait_for_stream();
  bool is_right = probe.prove<DType::U32, Op::Sum, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor>() &&
                  probe.prove<DType::U64, Op::Sum, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor>() &&
                  probe.prove<DType::I32, Op::Min, Op::Max>() && probe.prove<DType::I64, Op::Min, Op::Max>() &&
                  probe.prove<DType::F16, Op::Sum>() && probe.prove<DType::BF16, Op::Sum>() &&
                  probe.prove<DType::F32, Op::Sum>() && probe.prove<DType::F64, Op::Sum>() && probe.prove_stores();
  is_right = Block::all(is_right);
  if (threadIdx.x == 0) global<u32>(probe.own()) = !is_right;
  alias_fence();
  fence(MemoryScope::System);
}

#include "abi.cuh"
