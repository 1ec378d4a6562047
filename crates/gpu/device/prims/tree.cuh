// The fixed tree, on one thread's registers.
#pragma once
#include "prims/formats.cuh"

namespace tutti {

// Flipping bits of the operands and of the result turns Min into a maximum, or makes it signed, and And into an or.
// Max is only for FNUZ, whose zero would turn into its NaN.
enum class Combine : u8 { Sum, Product, Min, And, Xor, Max };

template <class Wide>
TUTTI_INLINE Wide sum_of(Wide a, Wide b) {
  return a + b;
}
template <class Wide>
TUTTI_INLINE Wide product_of(Wide a, Wide b) {
  return a * b;
}
TUTTI_INLINE u32 least_of(u32 a, u32 b) { return min(a, b); }
TUTTI_INLINE u64 least_of(u64 a, u64 b) { return min(a, b); }
// When neither is less, joining their bits lets -0 beat +0, and a NaN beat anything.
TUTTI_INLINE double least_of(double a, double b) {
  return a < b ? a : b < a ? b : bit_cast<double>(bit_cast<u64>(a) | bit_cast<u64>(b));
}

// One node of the tree.
template <Combine COMBINE, class Wide>
TUTTI_INLINE Wide combine(Wide left, Wide right) {
  if constexpr (COMBINE == Combine::Sum) return sum_of(left, right);
  else if constexpr (COMBINE == Combine::Product) return product_of(left, right);
  else if constexpr (COMBINE == Combine::Min) return least_of(left, right);
  else if constexpr (COMBINE == Combine::Max) return -least_of(-left, -right);
  else if constexpr (COMBINE == Combine::And) return left & right;
  else return left ^ right;
}

// A thread's way through the tree. It holds a batch of sources at a time, and the batches have LEVELS of nodes above.
template <int BATCH_SIZE, int LEVELS = 0>
struct Tree {
  static constexpr int BATCH = BATCH_SIZE;
  static constexpr bool HAS_ONE_BATCH = LEVELS == 0;
  // For each level, room for a vector's elements in their wide type.
  using Waiting = Vector[LEVELS ? LEVELS : 1][4];

  // The first source of this batch, and the number of all.
  int first, sources;
  // The results of earlier batches that wait for a right-hand neighbour.
  Vector (*waiting)[4];

  TUTTI_INLINE bool has(int index) const { return first + index < sources; }
  TUTTI_INLINE bool is_last() const { return HAS_ONE_BATCH || !has(BATCH); }

  // Joins a batch. A node with no neighbour moves up as it is.
  template <class Value, class Join>
  TUTTI_INLINE Value join_batch(Value (&node)[BATCH], Join join) const {
#pragma unroll
    for (int gap = 1; gap < BATCH; gap *= 2)
#pragma unroll
      for (int left = 0; left < BATCH; left += 2 * gap)
        if (has(left + gap)) node[left] = join(node[left], node[left + gap]);
    return node[0];
  }

  // Takes a batch's result up the tree as a binary counter carries. The last batch gathers all that waits.
  template <class Value, class WaitingAt, class Join>
  TUTTI_INLINE void carry(Value& value, WaitingAt waiting_at, Join join) const {
#pragma unroll 1
    for (int level = 0; !HAS_ONE_BATCH && BATCH << level < sources; ++level) {
      if (first & BATCH << level) value = join(waiting_at(level), value);
      else if (!is_last()) return void(waiting_at(level) = value);
    }
  }
};

template <class T, int COUNT>
struct Array {
  T at[COUNT];
};

// The elements of one word of a format, widened.
template <class F>
using WideWord = Array<typename F::Wide, F::ELEMENTS>;

// Combines the word with this index of a batch. `leaf(source, element)` gives the operands.
template <class F, Combine COMBINE, class Tree, class Leaf>
TUTTI_INLINE WideWord<F> reduce_word(Tree tree, int index, Leaf leaf) {
  using Wide = typename F::Wide;
  auto join = [](Wide left, Wide right) { return combine<COMBINE>(left, right); };
  WideWord<F> result;
#pragma unroll
  for (int element = 0; element < F::ELEMENTS; ++element) {
    Wide leaves[Tree::BATCH];
#pragma unroll
    for (int source = 0; source < Tree::BATCH; ++source) leaves[source] = leaf(source, element);
    result.at[element] = tree.join_batch(leaves, join);
  }
  auto waiting_at = [&](int level) -> auto& { return reinterpret_cast<WideWord<F>&>(tree.waiting[level][index]); };
  tree.carry(result, waiting_at, [&](const WideWord<F>& left, WideWord<F> right) {
#pragma unroll
    for (int element = 0; element < F::ELEMENTS; ++element)
      right.at[element] = join(left.at[element], right.at[element]);
    return right;
  });
  return result;
}

// Combines a batch of operands, each a Vector or a u64 of elements. `finish` takes the wide result of each word, before
// it is rounded. Only the last batch's result counts.
template <class F, Combine COMBINE, class Data, class Tree, class Finish>
TUTTI_INLINE Data reduce_batch(const Data* batch, Tree tree, typename F::Word flip, Finish finish) {
  constexpr int WORDS = sizeof(Data) / sizeof(flip);
  using Words = Array<typename F::Word, WORDS>;
  Words result;
#pragma unroll
  for (int word = 0; word < WORDS; ++word) {
    WideWord<F> wide = reduce_word<F, COMBINE>(tree, word, [&](int source, int element) {
      return F::widen(bit_cast<Words>(batch[source]).at[word] ^ flip, element);
    });
    finish(wide);
    result.at[word] = F::narrow(wide.at) ^ flip;
  }
  return bit_cast<Data>(result);
}

}  // namespace tutti
