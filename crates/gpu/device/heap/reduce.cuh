// The reduction over any number of PEs, for a type and an operator that are known when the kernel is compiled.
#pragma once
#include "prims/multicast.cuh"
#include "heap/heap.cuh"

// CUDA's own, if the program includes their headers.
struct __half;
struct __nv_bfloat16;

namespace tutti {

// For programs that do not.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

template <class T>
constexpr DType DTYPE_OF = DType(2 * (sizeof(T) == 8 ? 3 : sizeof(T) / 2) + (T(-1) > T(0)));
template <>
inline constexpr DType DTYPE_OF<f16> = DType::F16;
template <>
inline constexpr DType DTYPE_OF<__half> = DType::F16;
template <>
inline constexpr DType DTYPE_OF<bf16> = DType::BF16;
template <>
inline constexpr DType DTYPE_OF<__nv_bfloat16> = DType::BF16;
template <>
inline constexpr DType DTYPE_OF<float> = DType::F32;
template <>
inline constexpr DType DTYPE_OF<double> = DType::F64;

template <DType TYPE>
struct FormatOf : Integer<u32, 8 << int(TYPE) / 2> {};
template <>
struct FormatOf<DType::I64> : Integer<u64, 64> {};
template <>
struct FormatOf<DType::U64> : Integer<u64, 64> {};
template <>
struct FormatOf<DType::F16> : F16 {};
template <>
struct FormatOf<DType::BF16> : BF16 {};
template <>
struct FormatOf<DType::F32> : F32 {};
template <>
struct FormatOf<DType::F64> : F64 {};

// Where each PE's operands begin, and where the result goes. This PE's own need not be in the range.
struct Operands {
  Address to, first, own;
  u64 stride;
  int count, me;

  TUTTI_INLINE int sources() const { return count; }
  TUTTI_INLINE Pointer source(int rank) const { return {rank == me ? own : first + rank * stride}; }
  TUTTI_INLINE int destinations() const { return 1; }
  TUTTI_INLINE Pointer destination(int) const { return {to}; }
  TUTTI_INLINE bool is_aligned() const { return (to | first | own) % sizeof(Vector) == 0; }
};

template <DType TYPE, Op OP>
struct Reduce {
  using F = FormatOf<TYPE>;
  using Word = typename F::Word;
  static constexpr u64 SIZE = sizeof(Word) / F::ELEMENTS;
  static constexpr bool IS_FLOAT = TYPE >= DType::F16, IS_SIGNED = int(TYPE) % 2 == 0;
  static_assert(!IS_FLOAT || OP < Op::And, "and, or and xor are for integers only");

  // See `Combine`.
  static constexpr Word SIGNS = ~Word(0) / (~Word(0) >> 8 * (sizeof(Word) - SIZE)) << (8 * SIZE - 1);
  static constexpr Word UNSIGN = !IS_FLOAT && IS_SIGNED ? SIGNS : 0, REVERSE = IS_FLOAT ? SIGNS : ~Word(0);
  static constexpr Word FLIP = OP == Op::Min ? UNSIGN : OP == Op::Max ? UNSIGN ^ REVERSE : OP == Op::Or ? ~Word(0) : 0;
  static constexpr Combine COMBINE = OP < Op::Max    ? Combine(OP)
                                     : OP == Op::Max ? Combine::Min
                                     : OP == Op::Xor ? Combine::Xor
                                                     : Combine::And;

  // Up to 128 PEs.
  using AnyTree = Tree<4, 5>;

  template <class Scope, class Tree, int ROWS, class Load>
  TUTTI_INLINE static void reduce_range(Load load, const Operands& operands, u64 start, u64 end) {
    auto arithmetic = [](const Vector* batch, Tree tree) {
      return reduce_batch<F, COMBINE>(batch, tree, FLIP, [](WideWord<F>&) {});
    };
    reduce<Scope, Tree, ROWS, true>(arithmetic, load, StoreTo<Operands>{operands}, start, end);
  }

  // It does not synchronise. The result may replace this PE's own operands.
  template <class Scope>
  TUTTI_INLINE static void run(Operands operands, u64 bytes) {
    bool is_short = operands.count <= 2 && operands.is_aligned() && bytes % sizeof(Vector) == 0 &&
                    bytes <= Scope::size() * sizeof(Vector);
    if (is_short) reduce_range<Scope, Tree<2>, 1>(LoadAligned<Operands>{{operands}}, operands, 0, bytes);
    else run_long<Scope>(operands, bytes);
  }

  template <class Scope>
  TUTTI_OUTLINE static void run_long(Operands operands, u64 bytes) {
    u64 whole = operands.is_aligned() ? bytes / sizeof(Vector) * sizeof(Vector) : 0;
    LoadAligned<Operands> aligned = {{operands}};
    if (operands.count <= 2) reduce_range<Scope, Tree<2>, 4>(aligned, operands, 0, whole);
    else reduce_range<Scope, AnyTree, 1>(aligned, operands, 0, whole);
    reduce_range<Scope, AnyTree, 1>(LoadFrom<Operands>{operands, true}, operands, whole, bytes);
  }

  // `from` is the multicast address of a slot.
  template <class Scope>
  TUTTI_OUTLINE static void run_in_switch(Address to, Address from, u64 bytes) {
    alias_fence();
    Operands operands = {to};
    reduce<Scope, Tree<1>, 1, true>(Unchanged{}, LoadFromSwitch<TYPE, OP>{from, !operands.is_aligned()},
                                    StoreTo<Operands>{operands}, 0, bytes);
  }
};

}  // namespace tutti
