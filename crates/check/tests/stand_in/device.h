// CUDA C++'s built-in names and the PTX instructions that Tutti uses, for a CPU's compiler.
#pragma once
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <initializer_list>
#include <type_traits>
#include <utility>

#include "kernel.h"

// Such a function applies the rules to its accesses by itself.
#define UNCHECKED __attribute__((no_sanitize_thread))

#define threadIdx stand_in::position.thread
#define blockIdx stand_in::position.block
#define blockDim stand_in::position.threads
#define gridDim stand_in::position.blocks

#define __device__
#define __host__
#define __global__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static thread_local

#ifdef __AMDGCN__
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> constexpr T max(T a, T b) { return a < b ? b : a; }
#else
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> constexpr auto max(A a, B b) { return a < b ? b : a; }
#endif
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
extern "C" inline void cudaGraphSetConditional(unsigned long long handle, unsigned value) { *reinterpret_cast<unsigned*>(handle) = value; }
inline void __nanosleep(unsigned) { stand_in::poll(); }

inline void __syncthreads() { stand_in::meet(false); }
inline int __syncthreads_count(int yes) { return stand_in::meet(false, yes).not_zero; }
inline int __syncthreads_or(int yes) { return __syncthreads_count(yes) != 0; }
inline int __syncthreads_and(int yes) { return !__syncthreads_or(!yes); }
inline void __syncwarp(unsigned = ~0u) { stand_in::meet(true); }
inline int __any_sync(unsigned, int yes) { return stand_in::meet(true, yes).not_zero != 0; }
inline int __all_sync(unsigned mask, int yes) { return !__any_sync(mask, !yes); }
template <class T> T __shfl_sync(unsigned, T own, int from) { return stand_in::meet(true, own).values[from]; }
inline unsigned __shfl_xor_sync(unsigned, unsigned own, int bits) { return stand_in::meet(true, own).values[threadIdx.x % 32 ^ bits]; }
inline unsigned __ballot_sync(unsigned, int yes) {
  unsigned long long bits = 0, lane = 0;
  for (unsigned long long value : stand_in::meet(true, yes != 0).values) bits |= value << lane++;
  return bits;
}
inline int __reduce_max_sync(unsigned, int own) {
  unsigned long long most = 0;
  for (unsigned long long value : stand_in::meet(true, own + (1ll << 31)).values) most = max(most, value);
  return most - (1ll << 31);
}

#define ATOMIC(NAME, SCOPE, builtin) \
  template <class T, class U> UNCHECKED T NAME(T* at, U value) { \
    return stand_in::check(at, sizeof(T), stand_in::Access::SCOPE), builtin(at, T(value), __ATOMIC_SEQ_CST); \
  }
#define ATOMICS(NAME, builtin) ATOMIC(NAME, GpuAtomic, builtin) ATOMIC(NAME##_system, SystemAtomic, builtin)
ATOMICS(atomicAdd, __atomic_fetch_add)
ATOMICS(atomicSub, __atomic_fetch_sub)
ATOMICS(atomicAnd, __atomic_fetch_and)
ATOMICS(atomicOr, __atomic_fetch_or)
ATOMICS(atomicXor, __atomic_fetch_xor)
ATOMICS(atomicExch, __atomic_exchange_n)
template <class T> UNCHECKED T atomicCAS_system(T* at, T expected, T value) {
  return stand_in::check(at, sizeof(T), stand_in::Access::SystemAtomic), __sync_val_compare_and_swap(at, expected, value);
}

// An instruction is a function of its text and its operands, in the order that they are written.
namespace ptx {

struct Text {
  const char* text;
  bool has(const char* part) const { return strstr(text, part); }
  [[noreturn]] void refuse(const char* why) const { fprintf(stderr, "stand-in: %s %s\n", text, why), abort(); }
};

struct At {
  unsigned long long address;

  template <class T> volatile T* checked(Text text, size_t count) const {
    if (address % (count * sizeof(T))) text.refuse("has a misaligned address");
    return reinterpret_cast<volatile T*>(address);
  }
};

template <class To, class From> To as(From from) { To to{}; memcpy(&to, &from, min(sizeof to, sizeof from)); return to; }

// A weak access, as of `ld.global`, has its space straight after the instruction's name.
template <class T, class... More>
UNCHECKED void ld(Text text, At at, T& first, More&... more) {
  bool is_weak = text.text[3] == 'g';
  if (!is_weak) stand_in::poll();
  volatile T* from = at.checked<T>(text, 1 + sizeof...(more));
  if (!stand_in::check(from, sizeof(T) * (1 + sizeof...(more)), is_weak ? stand_in::Access::Load : stand_in::Access::OrderedLoad, !is_weak))
    return void((first = ~T(), ((more = ~T()), ...)));
  first = *from++, ((more = *from++), ...);
}

template <class T, class... More>
UNCHECKED void st(Text text, At at, T first, More... more) {
  bool is_weak = text.text[3] == 'g';
  volatile T* to = at.checked<T>(text, 1 + sizeof...(more));
  if (!stand_in::check(to, sizeof(T) * (1 + sizeof...(more)), is_weak ? stand_in::Access::Store : stand_in::Access::OrderedStore, !is_weak)) return;
  if (is_weak) return void((*to++ = first, ((*to++ = more), ...)));
  // Only each 8 bytes arrive whole.
  T all[] = {first, T(more)...};
  constexpr size_t PART = sizeof all < 8 ? sizeof all : 8;
  for (size_t at = 0; at < sizeof all; at += PART) {
    unsigned long long part = 0;
    memcpy(&part, reinterpret_cast<char*>(all) + at, PART), stand_in::store(reinterpret_cast<volatile char*>(to) + at, PART, part);
  }
}

inline void discard(Text, At at) { memset(reinterpret_cast<void*>(at.address), 0xdd, 128); }
UNCHECKED inline void fence(Text text) {
  if (text.has(".alias")) stand_in::alias_fence();
  if (text.has(".sys")) stand_in::system_fence(!text.has(".acquire"), !text.has(".release"));
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
inline void griddepcontrol(Text) {}
inline void mov(Text, unsigned long long& now) {
  timespec time;
  stand_in::poll(), clock_gettime(CLOCK_MONOTONIC, &time), now = time.tv_sec * 1000000000ull + time.tv_nsec;
}

inline void add(Text, float& sum, float a, float b) { sum = a + b; }
inline void mul(Text, float& product, float a, float b) { product = a * b; }
inline void min(Text, float& least, float a, float b) { least = a != a || b != b ? NAN : a < b || (a == b && __builtin_signbit(a)) ? a : b; }

inline float widen(bool is_bf16, unsigned short bits) { return is_bf16 ? as<float>(unsigned(bits) << 16) : float(as<_Float16>(bits)); }
inline unsigned narrow(bool is_bf16, float wide) {
  unsigned bits = as<unsigned>(wide);
  return !is_bf16 ? as<unsigned short>(_Float16(wide)) : wide != wide ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline void cvt(Text, float& wide, unsigned short half) { wide = widen(false, half); }
inline void cvt(Text text, unsigned& pair, float high, float low) { pair = narrow(text.has("bf16"), high) << 16 | narrow(text.has("bf16"), low); }

// The value of an fp8 format's bits, where those are finite.
inline float fp8_value(bool is_e4m3, unsigned bits) {
  int digits = is_e4m3 ? 3 : 2, exponent = (bits & 0x7f) >> digits, fraction = bits & ((1 << digits) - 1);
  float size = ldexpf(fraction + (exponent ? 1 << digits : 0), max(exponent, 1) - (is_e4m3 ? 7 : 15) - digits);
  return bits & 0x80 ? -size : size;
}
// The nearest finite one, and the even of two.
inline unsigned fp8_bits(bool is_e4m3, float wide) {
  if (wide != wide) return 0x7f;
  unsigned bits = 0, most = is_e4m3 ? 0x7e : 0x7b;
  for (unsigned step = 64; step; step /= 2) bits += bits + step <= most && fp8_value(is_e4m3, bits + step) <= fabsf(wide) ? step : 0;
  float middle = (fp8_value(is_e4m3, bits) + fp8_value(is_e4m3, bits + 1)) / 2;
  bits += bits < most && (fabsf(wide) > middle || (fabsf(wide) == middle && bits % 2));
  return bits | (as<unsigned>(wide) >> 24 & 0x80);
}
inline void cvt(Text text, unsigned short& pair, float high, float low) { pair = fp8_bits(text.has("e4m3"), high) << 8 | fp8_bits(text.has("e4m3"), low); }
inline void cvt(Text, unsigned& halves, unsigned short e4m3s) {
  auto half = [](unsigned bits) { return narrow(false, (bits & 0x7f) == 0x7f ? NAN : fp8_value(true, bits)); };
  halves = half(e4m3s >> 8) << 16 | half(e4m3s & 0xff);
}

// A switch adds in an order of its own.
template <class T>
T reduce_in_switch(Text text, unsigned long long address) {
  unsigned long long members[128];
  int count = stand_in::members_of(text.text, address, members);
  auto plus = [](auto a, auto b) { return a + b; };
  auto fold = [&](auto read, auto combine) {
    auto result = read(*reinterpret_cast<T*>(members[count - 1]));
    for (int member = count - 2; member >= 0; --member) result = combine(result, read(*reinterpret_cast<T*>(members[member])));
    return result;
  };
  auto same = [](T bits) { return bits; };
  if (text.has("16x2")) {
    auto half = [&](int shift) { return narrow(text.has("bf16"), fold([&](T bits) { return widen(text.has("bf16"), bits >> shift); }, plus)) << shift; };
    return half(0) | half(16);
  }
  if (text.has(".f32")) return as<T>(fold(as<float, T>, plus));
  if (text.has(".f64")) return as<T>(fold(as<double, T>, plus));
  T sign = text.has(".s32") || text.has(".s64") ? T(1) << (8 * sizeof(T) - 1) : 0;
  return fold(same, [&](T a, T b) -> T {
    if (text.has(".min") || text.has(".max")) return ((a ^ sign) < (b ^ sign)) == text.has(".min") ? a : b;
    return text.has(".add") ? a + b : text.has(".and") ? a & b : text.has(".or") ? a | b : a ^ b;
  });
}

template <class Bits>
void store_in_switch(Text text, unsigned long long address, std::initializer_list<Bits> words) {
  unsigned long long members[16];
  for (int member = stand_in::members_of(text.text, address, members); member--;)
    for (size_t at = 0; at < words.size(); ++at) stand_in::store(reinterpret_cast<Bits*>(members[member]) + at, sizeof(Bits), words.begin()[at]);
}

template <class... T>
void multimem(Text text, At at, T&... words) {
  using Bits = std::conditional_t<(sizeof(T) | ...) == 8, unsigned long long, unsigned>;
  at.checked<Bits>(text, sizeof...(words));
  if (text.has("multimem.st")) return store_in_switch(text, at.address, {as<Bits>(words)...});
  ((words = as<T>(reduce_in_switch<Bits>(text, at.address)), at.address += sizeof(T)), ...);
}

}  // namespace ptx

#include "amdgcn.h"

namespace stand_in {

template <class... Argument, size_t... AT>
UNCHECKED void* enter(void (*kernel)(Argument...), void* copy, void** arguments, std::index_sequence<AT...>) {
  // They lie as in a GPU's memory.
  size_t end = 0, offsets[] = {(end += -end % alignof(Argument) + sizeof(Argument), end - sizeof(Argument))..., 0};
  if (copy) return own_arguments = copy, kernel(*reinterpret_cast<Argument*>(static_cast<char*>(copy) + offsets[AT])...), nullptr;
  char* all = static_cast<char*>(aligned_alloc(64, end + 64 - end % 64));
  return (memcpy(all + offsets[AT], arguments[AT], sizeof(Argument)), ...), all;
}

// See `Entry`.
template <class... Argument>
void* enter(void (*kernel)(Argument...), void* copy, void** arguments) {
  return enter(kernel, copy, arguments, std::index_sequence_for<Argument...>());
}

}  // namespace stand_in
