// A user's operator. The host compiles kernels for it with ELEMENT_BYTES defined, and this `apply` is theirs.
#pragma once
#include "comm/reduce_copy.cuh"

#ifdef ELEMENT_BYTES
namespace user {
// NVRTC takes every function for one of the device.
#ifdef __AMDGCN__
#pragma clang force_cuda_host_device begin
#include "operator.cu"
#pragma clang force_cuda_host_device end
#else
#include "operator.cu"
#endif
}

namespace tutti {

using user::Element;
static_assert(sizeof(Element) == ELEMENT_BYTES, "`Element` must have the size of the operator's Rust type");

// The widest access that any buffer of elements is aligned for.
#if ELEMENT_ALIGNMENT >= 8
using ElementUnit = u64;
#elif ELEMENT_ALIGNMENT == 4
using ElementUnit = u32;
#elif ELEMENT_ALIGNMENT == 2
using ElementUnit = u16;
#else
using ElementUnit = u8;
#endif

// An element as bytes, which need no constructor.
struct Stored {
  ElementUnit unit[sizeof(Element) / sizeof(ElementUnit)];
};

TUTTI_INLINE Stored combine_stored(const Stored& left, const Stored& right) {
  return bit_cast<Stored, Element>(user::combine(bit_cast<Element>(left), bit_cast<Element>(right)));
}

template <class Unit>
TUTTI_INLINE void copy_element(Stored* to, const u8* from) {
#pragma unroll
  for (int at = 0; at + sizeof(Unit) <= sizeof(Stored); at += sizeof(Unit)) {
    Unit unit = *reinterpret_cast<const Unit*>(from + at);
    memcpy(reinterpret_cast<u8*>(to) + at, &unit, sizeof unit);
  }
}

template <class Unit>
TUTTI_INLINE void copy_element(u8* to, const Stored* from) {
#pragma unroll
  for (int at = 0; at + sizeof(Unit) <= sizeof(Stored); at += sizeof(Unit)) {
    Unit unit;
    memcpy(&unit, reinterpret_cast<const u8*>(from) + at, sizeof unit);
    *reinterpret_cast<Unit*>(to + at) = unit;
  }
}

template <class WaitingAt>
TUTTI_INLINE Stored user_tree(Stored (&node)[BATCH], RankTree tree, WaitingAt waiting_at) {
  auto join = [](const Stored& left, const Stored& right) { return combine_stored(left, right); };
  Stored result = tree.join_batch(node, join);
  tree.carry(result, waiting_at, join);
  return result;
}

// Only elements that tile the data come here. Zeros pad the last of it, and their results are dropped.
template <class Data>
TUTTI_INLINE Data apply(const DeviceOp&, const Data* batch, RankTree tree) {
  if constexpr (sizeof(Data) % sizeof(Element)) {
    return batch[0];
  } else {
    constexpr int COUNT = sizeof(Data) / sizeof(Element);
    using Elements = Array<Stored, COUNT>;
    Elements result;
#pragma unroll
    for (int index = 0; index < COUNT; ++index) {
      Stored node[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) node[i] = bit_cast<Elements>(batch[i]).at[index];
      result.at[index] = user_tree(
          node, tree, [&](int level) -> Stored& { return reinterpret_cast<Stored*>(tree.waiting[level])[index]; });
    }
    return bit_cast<Data>(result);
  }
}

// The reduction of a user's elements that do not tile a vector. A thread takes one at a time.
TUTTI_INLINE void reduce_elements(const ReduceCopy& reduction, u32 part, u32 parts) {
  bool in_vectors = sizeof(Element) % sizeof(Vector) == 0 && !reduction.is_misaligned();
  auto transfer = [&](auto* to, const auto* from) {
    in_vectors ? copy_element<Vector>(to, from) : copy_element<ElementUnit>(to, from);
  };
  Stored waiting[RankTree::HAS_ONE_BATCH ? 1 : 4];
#pragma unroll 1
  for (u64 at = (part * u64(THREADS) + threadIdx.x) * sizeof(Element); at < reduction.bytes;
       at += u64(parts) * THREADS * sizeof(Element)) {
    Stored batch[BATCH];
#pragma unroll 1
    for (RankTree tree = {0, reduction.sources()};; tree.first += BATCH) {
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (tree.has(i)) transfer(&batch[i], &global<u8>(reduction.from[tree.first + i].at + at));
      batch[0] = user_tree(batch, tree, [&](int level) -> Stored& { return waiting[level]; });
      if (tree.is_last()) break;
    }
#pragma unroll 1
    for (int i = 0; i < reduction.destinations(); ++i) transfer(&global<u8>(reduction.to[i].at + at), &batch[0]);
  }
}

}  // namespace tutti
#endif
