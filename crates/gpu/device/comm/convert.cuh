// The reductions that multiply each source by a scalar of its own, keep the wide result, or are of FNUZ floats. They
// have kernels of their own, compiled with CONVERTS, since in the others they would spill registers.
#pragma once
#include "comm/reduce_copy.cuh"

namespace tutti {

// Every rank's scalar, which the block notes before its first reduce-copy.
TUTTI_INLINE u64* scalars() {
  __shared__ u64 scalars[MAX_RANKS];
  return scalars;
}

// A result that is not widened has only its first half.
struct Converted {
  Vector half[2];
};

template <class F, Combine COMBINE>
TUTTI_INLINE Converted convert_as(const DeviceOp& how, const Vector* batch, RankTree tree) {
  using Word = typename F::Word;
  using Wide = typename F::Wide;
  constexpr int WORDS = sizeof(Vector) / sizeof(Word);
  using Words = Array<Word, WORDS>;
  const Word flip = COMBINE == Combine::Min ? Word(how.flip) : 0;
  const bool is_scaled = COMBINE == Combine::Sum && how.scalar != Scalar::None;
  Wide factor[BATCH];
#pragma unroll
  for (int i = 0; i < BATCH; ++i) factor[i] = is_scaled ? F::widen(Word(scalars()[tree.first + i]), 0) : Wide(1);
  Words narrow;
  Converted result = {};
#pragma unroll
  for (int word = 0; word < WORDS; ++word) {
    WideWord<F> wide = reduce_word<F, COMBINE>(tree, word, [&](int source, int element) {
      return F::widen(bit_cast<Words>(batch[source]).at[word] ^ flip, element) * factor[source];
    });
    if constexpr (IS_FNUZ<F> && COMBINE == Combine::Sum)
#pragma unroll
      for (float& sum : wide.at) sum = how.divisor ? F::divide(sum, how.divisor, false) : sum;
    narrow.at[word] = F::narrow(wide.at);
    if constexpr (F::CAN_WIDEN)
#pragma unroll
      for (int element = 0; element < 2; ++element) {
        float kept = wide.at[element];
        if (COMBINE == Combine::Sum && how.divisor) kept = F::divide(kept, how.divisor, false);
        result.half[word / 2].word[word % 2 * 2 + element] = bit_cast<u32>(kept) ^ (flip & 0x80000000);
      }
  }
  if (!F::CAN_WIDEN || !how.widens) result.half[0] = bit_cast<Vector>(narrow);
  return result;
}

// Like `apply`. Only a sum scales, and only 16-bit floats widen.
TUTTI_INLINE Converted convert(const DeviceOp& how, const Vector* batch, RankTree tree) {
  return with_format<true>(how.format, [&](auto format) {
    using F = decltype(format);
    if constexpr (IS_FNUZ<F>)
      if (how.combine == Combine::Max) return convert_as<F, Combine::Max>(how, batch, tree);
    if constexpr (F::CAN_WIDEN || IS_FNUZ<F>) {
      if (how.combine == Combine::Product) return convert_as<F, Combine::Product>(how, batch, tree);
      if (how.combine == Combine::Min) return convert_as<F, Combine::Min>(how, batch, tree);
    }
    if constexpr (IS_BITWISE<F>) return Converted{};
    else return convert_as<F, Combine::Sum>(how, batch, tree);
  });
}

// The load policy and the store policy. A thread that widens takes two half vectors, half a warp's bytes apart, so that
// the warp's stores have no gaps. That needs all of the warp's bytes.
struct Converting : LoadFrom<ReduceCopy> {
  static constexpr int VECTOR = sizeof(Vector), WARP_BYTES = WARP_THREADS * VECTOR;
  bool widens;

  TUTTI_INLINE static u64 first_half(u64 at) { return at - VECTOR / 2 * FullWarp::rank(); }

  TUTTI_INLINE bool is_ragged(int left) const {
    return LoadFrom::is_ragged(left) || widens && u32(left + VECTOR * FullWarp::rank() - 1) < WARP_BYTES - 1;
  }

  template <class Body>
  TUTTI_INLINE void with_load(int index, u64 at, Body body) const {
    if (!widens) return LoadFrom::with_load(index, at, body);
    body([start = list.source(index).at + first_half(at)](u64 offset) {
      const u64* halves = &global<u64>(start + offset);
      return bit_cast<Vector>(Array<u64, 2>{halves[0], halves[WARP_THREADS]});
    });
  }

  TUTTI_INLINE void store(u64 at, const Converted& result) const {
    StoreTo<ReduceCopy> to = {list};
    to.store(widens ? 2 * first_half(at) : at, result.half[0]);
    if (widens) to.store(2 * first_half(at) + WARP_BYTES, result.half[1]);
  }

  TUTTI_INLINE void store_ragged(u64 at, const Converted& result, int bytes) const {
    StoreTo<ReduceCopy> to = {list};
    to.store_ragged(at << widens, result.half[0], min(bytes << widens, VECTOR));
    if (bytes << widens > VECTOR) to.store_ragged(2 * at + VECTOR, result.half[1], 2 * bytes - VECTOR);
  }
};

}  // namespace tutti
