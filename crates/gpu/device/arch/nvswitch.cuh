// Reduction inside an NVSwitch: one load through a multicast address combines every PE's memory. The switch has an
// order of its own, so a sum of floats need not have the tree's bits.
#pragma once
#include "arch/types.cuh"

namespace tutti {

// Stores to every PE's memory. The switch does not look at the bits.
TUTTI_INLINE void store_in_switch(Address at, Vector v) {
#if __CUDA_ARCH__ >= 900
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%4], {%0,%1,%2,%3};" ::"r"(v.word[0]), "r"(v.word[1]),
               "r"(v.word[2]), "r"(v.word[3]), "l"(at)
               : "memory");
#endif
}

template <DType TYPE, Op OP>
struct Switch {
  static constexpr bool IS_FLOAT = TYPE >= DType::F16, IS_SIGNED = int(TYPE) % 2 == 0;
  static constexpr u32 SIZE = size_of(TYPE);
  using Word = typename Sized<SIZE == 8 ? 8 : 4>::Bits;

  // It has no product and no narrow integers, and its minimum of floats lets a number beat a NaN.
#if __CUDA_ARCH__ >= 900
  static constexpr bool CAN = IS_FLOAT ? OP == Op::Sum : SIZE >= 4 && OP != Op::Product;
#else
  static constexpr bool CAN = false;
#endif

#define TUTTI_MULTIMEM(OPERATION) "multimem.ld_reduce.relaxed.sys.global." OPERATION
#define TUTTI_WORD(OPERATION, REGISTER) \
  asm volatile(TUTTI_MULTIMEM(OPERATION) " %0, [%1];" : REGISTER(word) : "l"(at) : "memory")
#define TUTTI_VECTOR(OPERATION)                                                     \
  asm volatile(TUTTI_MULTIMEM(OPERATION) " {%0,%1,%2,%3}, [%4];"                    \
               : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3]) \
               : "l"(at)                                                            \
               : "memory")
#define TUTTI_INTEGER(BITS, REGISTER)                                                \
  if constexpr (OP == Op::Sum) TUTTI_WORD("add.u" BITS, REGISTER);                   \
  else if constexpr (OP == Op::And) TUTTI_WORD("and.b" BITS, REGISTER);              \
  else if constexpr (OP == Op::Or) TUTTI_WORD("or.b" BITS, REGISTER);                \
  else if constexpr (OP == Op::Xor) TUTTI_WORD("xor.b" BITS, REGISTER);              \
  else if constexpr (OP == Op::Min && IS_SIGNED) TUTTI_WORD("min.s" BITS, REGISTER); \
  else if constexpr (OP == Op::Min) TUTTI_WORD("min.u" BITS, REGISTER);              \
  else if constexpr (IS_SIGNED) TUTTI_WORD("max.s" BITS, REGISTER);                  \
  else TUTTI_WORD("max.u" BITS, REGISTER)

  TUTTI_INLINE static Word load_word(Address at) {
    Word word;
    if constexpr (TYPE == DType::F64) TUTTI_WORD("add.f64", "=l");
    else if constexpr (SIZE == 4) {
      TUTTI_INTEGER("32", "=r");
    } else {
      TUTTI_INTEGER("64", "=l");
    }
    return word;
  }

  TUTTI_INLINE static Vector load_vector(Address at) {
    Vector v;
    if constexpr (TYPE == DType::F16) TUTTI_VECTOR("add.acc::f32.v4.f16x2");
    else if constexpr (TYPE == DType::BF16) TUTTI_VECTOR("add.acc::f32.v4.bf16x2");
    else if constexpr (TYPE == DType::F32) TUTTI_VECTOR("add.v4.f32");
    else {
#pragma unroll
      for (u32 offset = 0; offset < sizeof v; offset += SIZE) {
        auto word = load_word(at + offset);
        memcpy(&v.word[offset / 4], &word, sizeof word);
      }
    }
    return v;
  }

#undef TUTTI_INTEGER
#undef TUTTI_VECTOR
#undef TUTTI_WORD
#undef TUTTI_MULTIMEM
};

}  // namespace tutti
