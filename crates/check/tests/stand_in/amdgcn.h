// The built-in functions of AMD's compiler that Tutti uses, for a CPU's. device.h includes this.
#pragma once

enum { __HIP_MEMORY_SCOPE_SYSTEM };

namespace stand_in {
static thread_local void* own_arguments;
}
inline void* __builtin_amdgcn_kernarg_segment_ptr() { return stand_in::own_arguments; }

inline void __builtin_amdgcn_wave_barrier() { stand_in::meet(true); }
inline void __builtin_amdgcn_sched_barrier(int) { stand_in::reconverge(); }
inline unsigned long long __builtin_amdgcn_ballot_w64(bool yes) {
  unsigned long long bits = 0, lane = 0;
  for (unsigned long long value : stand_in::meet(true, yes).values) bits |= value << lane++;
  return bits;
}
inline int __builtin_amdgcn_ds_bpermute(int address, unsigned own) { return stand_in::meet(true, own).values[address / 4]; }
inline int __builtin_amdgcn_readfirstlane(unsigned own) { return stand_in::meet(true, own).values[0]; }

inline void __builtin_amdgcn_fence(int order, const char* scope) {
  if (!*scope) ptx::fence({order == __ATOMIC_ACQUIRE ? ".acquire.sys" : order == __ATOMIC_RELEASE ? ".release.sys" : ".sys"});
}
template <class T> T __hip_atomic_load(T* at, int, int) {
  T value;
  return ptx::ld({"ld.relaxed"}, {uintptr_t(at)}, value), value;
}
template <class T> void __hip_atomic_store(T* at, T value, int, int) { ptx::st({"st.relaxed"}, {uintptr_t(at)}, value); }
template <class T> UNCHECKED T atomicCAS(T* at, T expected, T value) {
  return stand_in::check(at, sizeof(T), stand_in::Access::GpuAtomic), __sync_val_compare_and_swap(at, expected, value);
}
template <class T> T __builtin_nontemporal_load(T* at) { return *at; }
template <class T> void __builtin_nontemporal_store(T value, T* at) { *at = value; }

inline void __builtin_amdgcn_s_sleep(int) { stand_in::poll(); }
inline unsigned long long __builtin_amdgcn_s_memrealtime() {
  unsigned long long now;
  return ptx::mov({}, now), now / 10;
}
namespace ptx {
inline void s_waitcnt(Text) {}
}
