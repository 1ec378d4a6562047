// The types and macros that all device code is written in.
#pragma once

namespace tutti {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// AMD's compiler works out constants as host code.
#ifdef __AMDGCN__
#define TUTTI_INLINE __host__ __device__ __forceinline__
#else
#define TUTTI_INLINE __device__ __forceinline__
#endif
// Code that is rare, or large and shared: one copy keeps the kernel quick to compile and small in the cache.
// Where device code is linked, a function takes no heed of its caller's launch bounds, so there it is inlined too.
// So it is on AMD's GPUs, where a call would put the kernel's arguments on each thread's stack.
#if defined(__CUDACC_RDC__) || defined(__AMDGCN__)
#define TUTTI_OUTLINE TUTTI_INLINE
#else
#define TUTTI_OUTLINE __device__ __noinline__
#endif

// For the assertions that compare a struct with the Rust. NVRTC has no `offsetof`.
#ifdef __GNUC__
#define TUTTI_OFFSET(type, field) __builtin_offsetof(type, field)
#else
#define TUTTI_OFFSET(type, field) __INTADDR__(&((type*)0)->field)
#endif

// These have the numbers of the planning crate's.
enum class DType : u8 { I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64 };
enum class Op : u8 { Sum, Product, Min, Max, And = 5, Or, Xor };

__host__ __device__ constexpr u32 size_of(DType type) {
  return type < DType::F16 ? 1 << int(type) / 2 : type == DType::F64 ? 8 : type == DType::F32 ? 4 : 2;
}

// Memory is addressed by number, as the host passes it.
using Address = u64;

template <class T>
TUTTI_INLINE T& global(Address at) {
  return *reinterpret_cast<T*>(at);
}

struct alignas(16) Vector {
  u32 word[4];
};

constexpr u32 CACHE_LINE = 128;

// Whether data will be wanted again soon. What passes through once leaves L2 first, so that scratch stays there.
enum class CachePolicy : bool { Soon, Never };

// Who must see an ordering: the other blocks of this GPU, or other GPUs and the host too.
enum class MemoryScope : u8 { Gpu, System };

template <class To, class From>
TUTTI_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <int BYTES>
struct Sized;
template <>
struct Sized<1> {
  using Bits = u8;
};
template <>
struct Sized<2> {
  using Bits = u16;
};
template <>
struct Sized<4> {
  using Bits = u32;
};
template <>
struct Sized<8> {
  using Bits = u64;
};
template <>
struct Sized<16> {
  struct Bits {
    u64 word[2];
  };
};
template <class T>
using BitsOf = typename Sized<sizeof(T)>::Bits;

}  // namespace tutti
