// Element formats. Each one widens the ELEMENTS of a Word to its Wide type, and narrows them back.
#pragma once
#include "arch/gpu.cuh"

namespace tutti {

// Signed integers use these too: their sums and products have the same bits.
template <class Bits, int BITS>
struct Integer {
  using Word = Bits;
  using Wide = Bits;
  using Element = typename Sized<BITS / 8>::Bits;
  static constexpr int ELEMENTS = 8 * sizeof(Word) / BITS;
  static constexpr bool IS_FLOAT = false, CAN_WIDEN = false;
  static constexpr Word MASK = ~Word(0) >> (8 * sizeof(Word) - BITS);

  TUTTI_INLINE static Wide widen(Word word, int element) { return word >> (element * BITS) & MASK; }

  TUTTI_INLINE static Word narrow(const Wide (&elements)[ELEMENTS]) {
    Word word = 0;
#pragma unroll
    for (int element = 0; element < ELEMENTS; ++element) word |= (elements[element] & MASK) << (element * BITS);
    return word;
  }

  // Divides the wrapped sum, toward zero.
  TUTTI_INLINE static Wide divide(Wide sum, u32 by, bool is_signed) {
    bool negative = is_signed && (sum >> (BITS - 1) & 1);
    Wide quotient = ((negative ? -sum : sum) & MASK) / by;
    return negative ? -quotient : quotient;
  }
};

template <class Bits, class Real, int COUNT>
struct Float {
  using Word = Bits;
  using Wide = Real;
  using Element = typename Sized<sizeof(Bits) / COUNT>::Bits;
  static constexpr int ELEMENTS = COUNT;
  static constexpr bool IS_FLOAT = true;
  // Whether its wide result may be the output.
  static constexpr bool CAN_WIDEN = COUNT == 2;

  TUTTI_INLINE static Wide divide(Wide sum, u32 by, bool) { return sum / Wide(by); }
};

template <class Bits, class Real>
struct Native : Float<Bits, Real, 1> {
  TUTTI_INLINE static Real widen(Bits word, int) { return bit_cast<Real>(word); }
  TUTTI_INLINE static Bits narrow(const Real (&elements)[1]) { return bit_cast<Bits>(elements[0]); }
};

using F32 = Native<u32, float>;
using F64 = Native<u64, double>;

struct F16 : Float<u32, float, 2> {
  TUTTI_INLINE static float widen(u32 word, int element) { return from_f16(word >> (16 * element)); }
  TUTTI_INLINE static u32 narrow(const float (&elements)[2]) { return to_f16_pair(elements[0], elements[1]); }
};

struct BF16 : Float<u32, float, 2> {
  TUTTI_INLINE static float widen(u32 word, int element) {
    return bit_cast<float>(element ? word & 0xffff0000 : word << 16);
  }
  TUTTI_INLINE static u32 narrow(const float (&elements)[2]) { return to_bf16_pair(elements[0], elements[1]); }
};

// The code of an 8-bit float's magnitude that is nearest to a finite one, and the even of two.
template <int MANTISSA, u32 BIAS>
TUTTI_INLINE u32 nearest_code(float magnitude) {
  constexpr u32 DROPPED = 23 - MANTISSA, LEAST_NORMAL = (128 - BIAS) << 23;
  // Adding the float whose last place is one subnormal step rounds to such steps.
  constexpr u32 ROUNDER = LEAST_NORMAL + (DROPPED << 23);
  u32 bits = bit_cast<u32>(magnitude);
  u32 subnormal = bit_cast<u32>(magnitude + bit_cast<float>(ROUNDER)) - ROUNDER;
  u32 normal = ((bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED) - ((127 - BIAS) << MANTISSA);
  return bits < LEAST_NORMAL ? subnormal : normal;
}

// E4M3 or E5M2, by the bits of the mantissa. GPUs before sm_89 have no instructions for them.
template <int MANTISSA>
struct F8 : Float<u32, float, 4> {
  static constexpr bool E4M3 = MANTISSA == 3;

  TUTTI_INLINE static float widen(u32 word, int element) {
    if (!E4M3) return F16::widen((element % 2 ? word : word << 8) & 0xff00ff00, element / 2);
#ifdef TUTTI_CONVERTS_FP8
    return F16::widen(e4m3_to_f16_pair(word >> (16 * (element / 2))), element % 2);
#else
    // Laid into an f16, the number is 256 times too small. Only a NaN carries into the top bit of the exponent.
    u32 pair = element % 2 ? word : word << 8, magnitudes = (pair & 0x7f007f00) >> 1;
    u32 halves = (pair & 0x80008000) | magnitudes | (magnitudes + 0x00800080 & 0x40004000);
    return 256.0f * F16::widen(halves, element / 2);
#endif
  }

  TUTTI_INLINE static u32 narrow(const float (&elements)[4]) {
    return narrow_two(elements[0], elements[1]) | narrow_two(elements[2], elements[3]) << 16;
  }

#ifdef TUTTI_CONVERTS_FP8
  TUTTI_INLINE static u32 narrow_two(float low, float high) { return to_fp8_pair<E4M3>(low, high); }
#else
  TUTTI_INLINE static u32 narrow_two(float low, float high) { return narrow_one(low) | narrow_one(high) << 8; }

  TUTTI_INLINE static u32 narrow_one(float wide) {
    const u32 code = nearest_code<MANTISSA, E4M3 ? 7 : 15>(fminf(fabsf(wide), E4M3 ? 448.0f : 57344.0f));
    return wide != wide ? 0x7f : (bit_cast<u32>(wide) >> 24 & 0x80) | code;
  }
#endif
};

// The same two in AMD's FNUZ encodings. Their bias is one more, they have no infinity, and the code of -0 is their NaN.
template <int MANTISSA>
struct F8Fnuz : Float<u32, float, 4> {
  static constexpr u32 BIAS = MANTISSA == 3 ? 8 : 16, NOT_A_NUMBER = 0x80;

  TUTTI_INLINE static float widen(u32 word, int element) {
    const u32 code = word >> (8 * element) & 0xff;
    // Laid into an f32, subnormals included, it lacks only the difference of the biases.
    const float small = bit_cast<float>((code & 0x80) << 24 | (code & 0x7f) << (23 - MANTISSA));
    return product_of(small, bit_cast<float>(code == NOT_A_NUMBER ? 0x7fffffff : (254 - BIAS) << 23));
  }

  TUTTI_INLINE static u32 narrow(const float (&elements)[4]) {
    u32 word = 0;
#pragma unroll
    for (int element = 0; element < 4; ++element) {
      const float wide = elements[element];
      const u32 code = nearest_code<MANTISSA, BIAS>(fminf(fabsf(wide), MANTISSA == 3 ? 240.0f : 57344.0f));
      word |= (wide != wide ? NOT_A_NUMBER : code && wide < 0 ? code | 0x80 : code) << (8 * element);
    }
    return word;
  }
};

template <class F>
constexpr bool IS_FNUZ = false;
template <int MANTISSA>
inline constexpr bool IS_FNUZ<F8Fnuz<MANTISSA>> = true;

// What and, or and xor work on, whatever the elements are.
struct Bitwise : Integer<u32, 32> {};

template <class F>
constexpr bool IS_BITWISE = false;
template <>
inline constexpr bool IS_BITWISE<Bitwise> = true;

enum class Format : u8 { Int8, Int16, Int32, Int64, F16, BF16, F32, F64, E4M3, E5M2, Bits, E4M3Fnuz, E5M2Fnuz };

// Calls `body` with a value of the format's type. The kernels of the usual calls leave out FNUZ, and stay small.
template <bool WITH_FNUZ = false, class Body>
TUTTI_INLINE auto with_format(Format format, Body body) {
  if constexpr (WITH_FNUZ) {
    if (format == Format::E4M3Fnuz) return body(F8Fnuz<3>{});
    if (format == Format::E5M2Fnuz) return body(F8Fnuz<2>{});
  }
  switch (format) {
    case Format::Int8: return body(Integer<u32, 8>{});
    case Format::Int16: return body(Integer<u32, 16>{});
    case Format::Int32: return body(Integer<u32, 32>{});
    case Format::Int64: return body(Integer<u64, 64>{});
    case Format::F16: return body(F16{});
    case Format::BF16: return body(BF16{});
    case Format::F32: return body(F32{});
    case Format::F64: return body(F64{});
    case Format::E4M3: return body(F8<3>{});
    case Format::E5M2: return body(F8<2>{});
    default: return body(Bitwise{});
  }
}

}  // namespace tutti
