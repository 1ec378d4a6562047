// One PE's handle on a symmetric heap, with the one-sided calls.
//
// A remote object is named by the address of this PE's own. A call with a bad argument touches nothing, and fails the
// communicator with an error for the host. So does a wait whose peer has died, or that reaches the timeout.
//
// A call to another host waits until it is complete there, so nothing is ever left for a fence to wait for.
#pragma once
#include "heap/remote.cuh"

namespace tutti {

enum class Compare : int { Equal, NotEqual, Greater, LessOrEqual, Less, GreaterOrEqual };
enum class Atomic : int { Fetch, Set, Add, And, Or, Xor, CompareSwap };

template <class T>
struct IsFloat {
  static constexpr bool VALUE = false;
};
template <>
struct IsFloat<float> {
  static constexpr bool VALUE = true;
};
template <>
struct IsFloat<double> {
  static constexpr bool VALUE = true;
};

// A parameter that takes its type from another.
template <class T>
struct Same {
  using Type = T;
};
template <class T>
using Like = typename Same<T>::Type;

// The bytes of `count` elements, or more than any heap has.
TUTTI_INLINE u64 bytes_of(u64 count, u64 size) { return count >> 48 ? ~0ull >> 8 : count * size; }

// The host's `Heap::handle` makes it. It mirrors `HeapHandle` in abi/heap.rs, which documents the fields.
struct Heap {
  Address own, scratch, abort_flag, statuses, queue;
  u64 stride, scratch_stride;
  u32 status_stride;
  u8 me, ranks;
  MemoryScope reach;
  u8 on_host;
  u64 has_atomics;

  TUTTI_INLINE int pe() const { return me; }
  TUTTI_INLINE int pes() const { return ranks; }

  // A PE's object for plain loads and stores, or null if this host has no such PE or object.
  template <class T>
  TUTTI_INLINE T* peer(T* object, int pe) const {
    return u32(pe) < ranks && local_rank(pe) >= 0 && holds(Address(object), 1)
               ? reinterpret_cast<T*>(moved(Address(object), pe))
               : nullptr;
  }

  // When it returns, `source` can be reused.
  template <class Scope = Thread, class T>
  TUTTI_INLINE bool put(T* dest, const T* source, u64 count, int pe) const {
    u64 bytes = bytes_of(count, sizeof(T));
    if (!admits(Address(dest), bytes, pe)) return false;
    if (is_remote(pe)) return copy_remotely<Scope>(RemoteCall::PUT, dest, source, bytes, pe);
    return copy<Scope>(moved(Address(dest), pe), Address(source), bytes), true;
  }

  template <class Scope = Thread, class T>
  TUTTI_INLINE bool get(T* dest, const T* source, u64 count, int pe) const {
    u64 bytes = bytes_of(count, sizeof(T));
    if (!admits(Address(source), bytes, pe)) return false;
    if (is_remote(pe)) return copy_remotely<Scope>(RemoteCall::GET, source, dest, bytes, pe);
    return copy<Scope>(Address(dest), moved(Address(source), pe), bytes), true;
  }

  // dest[i * dest_stride] = source[i * source_stride]
  template <class Scope = Thread, class T>
  TUTTI_INLINE bool put_strided(T* dest, const T* source, long long dest_stride, long long source_stride, u64 count,
                                int pe) const {
    if (!admits_strided(dest, dest_stride, count, pe)) return false;
    if (is_remote(pe))
      return copy_strided_remotely<Scope>(RemoteCall::PUT, dest, source, dest_stride, source_stride, count, pe);
    return copy_strided<Scope>(&global<T>(moved(Address(dest), pe)), source, dest_stride, source_stride, count), true;
  }

  template <class Scope = Thread, class T>
  TUTTI_INLINE bool get_strided(T* dest, const T* source, long long dest_stride, long long source_stride, u64 count,
                                int pe) const {
    if (!admits_strided(source, source_stride, count, pe)) return false;
    if (is_remote(pe))
      return copy_strided_remotely<Scope>(RemoteCall::GET, source, dest, source_stride, dest_stride, count, pe);
    return copy_strided<Scope>(dest, &global<T>(moved(Address(source), pe)), dest_stride, source_stride, count), true;
  }

  template <class T>
  TUTTI_INLINE void store(T* dest, Like<T> value, int pe) const {
    if (!admits_word(dest, pe)) return;
    if (is_remote(pe))
      use_remote_word(*this, RemoteCall::PUT, Address(dest), bit_cast<BitsOf<T>>(value), BitsOf<T>(), pe);
    else global<volatile BitsOf<T>>(moved(Address(dest), pe)) = bit_cast<BitsOf<T>>(value);
  }

  template <class T>
  TUTTI_INLINE T load(const T* source, int pe) const {
    BitsOf<T> bits = 0;
    if (!admits_word(source, pe)) return bit_cast<T>(bits);
    if (is_remote(pe)) bits = use_remote_word(*this, RemoteCall::GET, Address(source), bits, bits, pe);
    else bits = global<volatile BitsOf<T>>(moved(Address(source), pe));
    return bit_cast<T>(bits);
  }

  // Returns the old value. It orders nothing else. T has 4 or 8 bytes, and a float takes only Fetch and Set.
  // Where the link has no atomics, another PE's word takes only Fetch.
  template <class T>
  TUTTI_INLINE T atomic(T* dest, Atomic op, Like<T> operand, int pe, Like<T> expected = T()) const {
    if (!admits_word(dest, pe)) return T();
    if (!is_remote(pe)) return atomic_at<T>(moved(Address(dest), pe), op, operand, expected);
    if (u32(op) > u32(IsFloat<T>::VALUE ? Atomic::Set : Atomic::CompareSwap))
      return refuse(FaultKind::BadOperator, u64(op)), T();
    using Bits = BitsOf<T>;
    return bit_cast<T>(
        use_remote_word(*this, int(op), Address(dest), bit_cast<Bits>(operand), bit_cast<Bits>(expected), pe));
  }

  // An atomic that follows this thread's earlier stores and puts. A wait that sees it sees those too. Set works on any
  // link.
  template <class T>
  TUTTI_INLINE void signal(T* flag, Atomic op, Like<T> operand, int pe) const {
    release(reach);
    if (op == Atomic::Set) store(flag, operand, pe);
    else atomic(flag, op, operand, pe);
  }

  template <class Scope = Thread, class T, class Flag>
  TUTTI_INLINE bool put_signal(T* dest, const T* source, u64 count, Flag* flag, Atomic op, Like<Flag> operand,
                               int pe) const {
    if (!admits_word(flag, pe) || !put<Scope>(dest, source, count, pe)) return false;
    if (Scope::rank() == 0) signal(flag, op, operand, pe);
    return true;
  }

  // This thread's earlier stores, puts and atomics land before its later ones. That also completes them.
  TUTTI_INLINE void fence() const { total_fence(reach); }
  TUTTI_INLINE void quiet() const { fence(); }

  // Whether a word of this PE compares so with `value`. It is left in `seen`.
  template <class T>
  TUTTI_INLINE bool test(const T* word, Compare how, Like<T> value, T* seen = nullptr) const {
    if (u32(how) > u32(Compare::GreaterOrEqual)) return refuse(FaultKind::BadOperator, u64(how));
    if (!admits_word(word, me)) return false;
    T found = global<volatile T>(Address(word));
    if (seen) *seen = found;
    // For each comparison, whether it holds when the word is less, equal and greater.
    bool holds = 0613452 >> (3 * u32(how) + (found < value ? 0 : found == value ? 1 : 2)) & 1;
    if (holds) acquire(reach);
    return holds;
  }

  template <class T>
  TUTTI_INLINE bool wait_until(const T* word, Compare how, Like<T> value, T* seen = nullptr) const {
    return wait([&] { return test(word, how, value, seen); });
  }

  // Polls until `is_ready()`, which any PE may bring about. Returns false if the communicator fails first.
  template <class IsReady>
  TUTTI_INLINE bool wait(IsReady is_ready) const {
    bool is_met = is_ready();
    if (is_met || has_stopped()) return is_met;
    is_met = tutti::wait_until(caller(), [&] { return is_ready() ? NOBODY : pe(); });
    if (!is_met) give_up(caller());
    return is_met;
  }

  // Whether the communicator has failed. It reads host memory. A death or a timeout is found only while some call
  // waits.
  TUTTI_INLINE bool has_failed() const { return has_stopped() || host_abort_flag().stop_from != ~0ull; }

  // The rest is Tutti's own.

  // Whether a kernel has found that. From then on no call waits.
  TUTTI_INLINE bool has_stopped() const { return head(me).condition != Condition::Working; }

  // Each PE's part opens with the offset at which its allocations end, and has its queue's tickets and a table of local
  // ranks. Allocations start at FIRST.
  static constexpr u64 TICKETS_AT = 72, LOCAL_RANKS_AT = 128, FIRST = 256;

  // Where a PE's part lies in this host's range, or -1 if it is on another.
  TUTTI_INLINE int local_rank(int pe) const { return queue ? global<signed char>(own + LOCAL_RANKS_AT + pe) : pe; }

  TUTTI_INLINE bool is_remote(int pe) const { return queue && local_rank(pe) < 0; }
  TUTTI_INLINE RemoteQueue remote_queue() const { return {queue, own + TICKETS_AT}; }
  TUTTI_INLINE volatile ScratchHead& head(int rank) const {
    return global<ScratchHead>(scratch + rank * scratch_stride);
  }
  TUTTI_INLINE volatile GpuStatus& status(int rank) const { return global<GpuStatus>(statuses + rank * status_stride); }
  TUTTI_INLINE int status_index(int) const { return on_host; }
  TUTTI_INLINE volatile AbortFlag& host_abort_flag() const { return global<AbortFlag>(abort_flag); }
  // A collective has a number. It is added to `CallName::OF_HEAP`.
  TUTTI_INLINE CallerIn<Heap> caller(u64 number = 0) const { return {*this, 1ull << 62 | number, me}; }

  TUTTI_INLINE Address moved(Address at, int pe) const { return at + (local_rank(pe) - on_host) * stride; }
  TUTTI_INLINE bool holds(Address at, u64 bytes) const {
    u64 offset = at - own, end = global<u64>(own);
    return FIRST <= offset && offset <= end && bytes <= end - offset;
  }

  TUTTI_OUTLINE static void report_refusal(CallerIn<Heap> caller, FaultKind kind, u64 first, u64 second) {
    report(caller, kind,
           [&](volatile Fault& fault) { fault.signatures[0].word[0] = first, fault.signatures[0].word[1] = second; });
    give_up(caller);
  }
  TUTTI_INLINE bool refuse(FaultKind kind, u64 first = 0, u64 second = 0) const {
    return report_refusal(caller(), kind, first, second), false;
  }

  TUTTI_INLINE bool admits(Address at, u64 bytes, int pe) const {
    if (u32(pe) >= ranks) return refuse(FaultKind::BadPe, pe, ranks);
    return !bytes || holds(at, bytes) || refuse(FaultKind::OutsideHeap, at, bytes);
  }
  TUTTI_INLINE bool is_aligned(Address at, u64 bytes) const {
    return at % bytes == 0 || refuse(FaultKind::Misaligned, at, bytes);
  }
  template <class T>
  TUTTI_INLINE bool admits_word(const T* word, int pe) const {
    return admits(Address(word), sizeof(T), pe) && is_aligned(Address(word), sizeof(T));
  }
  template <class T>
  TUTTI_INLINE bool admits_strided(const T* first, long long step, u64 count, int pe) const {
    u64 gap = step < 0 ? -u64(step) : step;
    u64 extent = count < 2 ? 0 : bytes_of(float(gap) * float(count) > 1e14f ? ~0ull : gap * (count - 1), sizeof(T));
    return admits(Address(first) - (step < 0 ? extent : 0), count ? extent + sizeof(T) : 0, pe) &&
           is_aligned(Address(first), alignof(T));
  }

  template <class T>
  TUTTI_INLINE T atomic_at(Address at, Atomic op, T operand, T expected) const {
    if (IsFloat<T>::VALUE && op > Atomic::Set) return refuse(FaultKind::BadOperator, u64(op)), T();
    if (!has_atomics && op != Atomic::Fetch && at - own >= stride) return refuse(FaultKind::NoAtomics), T();
    using Bits = BitsOf<T>;
    Bits *word = &global<Bits>(at), bits = bit_cast<Bits>(operand);
    switch (op) {
      case Atomic::Fetch: return bit_cast<T>(Bits(global<volatile Bits>(at)));
      case Atomic::Set: return bit_cast<T>(atomicExch_system(word, bits));
      case Atomic::Add: return bit_cast<T>(atomicAdd_system(word, bits));
      case Atomic::And: return bit_cast<T>(atomicAnd_system(word, bits));
      case Atomic::Or: return bit_cast<T>(atomicOr_system(word, bits));
      case Atomic::Xor: return bit_cast<T>(atomicXor_system(word, bits));
      case Atomic::CompareSwap: return bit_cast<T>(atomicCAS_system(word, bit_cast<Bits>(expected), bits));
      default: return refuse(FaultKind::BadOperator, u64(op)), T();
    }
  }

  template <class Scope>
  TUTTI_INLINE bool copy_remotely(long long kind, const void* theirs, const void* ours, u64 bytes, int pe) const {
    RemoteCall call = RemoteCall::of_bytes(kind, Address(theirs) - own, bytes, pe);
    return call_remotely<Scope>(caller(), remote_queue(), call, Address(ours), 1);
  }

  // The other host spreads out elements of a word or a vector by itself. Any others travel one by one.
  template <class Scope, class T>
  TUTTI_INLINE bool copy_strided_remotely(long long kind, const T* theirs, const T* ours, long long their_stride,
                                          long long our_stride, u64 count, int pe) const {
    if constexpr (sizeof(T) <= sizeof(Vector) && sizeof(T) == alignof(T)) {
      RemoteCall call = {0, Address(theirs) - own, their_stride, count, 0, 0, sizeof(T), u32(pe), kind};
      return call_remotely<Scope>(caller(), remote_queue(), call, Address(ours), our_stride);
    } else {
      for (long long at = 0; u64(at) < count; ++at)
        if (!copy_remotely<Scope>(kind, theirs + at * their_stride, ours + at * our_stride, sizeof(T), pe))
          return false;
      return true;
    }
  }

  // A store, a load or an atomic. Only this function has the word in memory.
  template <class Bits>
  TUTTI_OUTLINE static Bits use_remote_word(Heap heap, long long kind, Address at, Bits word, Bits expected, int pe) {
    RemoteCall call = RemoteCall::of_bytes(kind, at - heap.own, sizeof(Bits), pe);
    if constexpr (sizeof(Bits) == 4 || sizeof(Bits) == 8)
      if (kind >= 0) call.count = 1, call.element_bytes = sizeof(Bits), call.operand = word, call.expected = expected;
    return call_remotely<Thread>(heap.caller(), heap.remote_queue(), call, Address(&word), 1) ? word : Bits();
  }

  template <class Scope>
  TUTTI_INLINE static void copy(Address to, Address from, u64 bytes) {
    Scope::sync();
    copy_bytes<Scope>(to, from, bytes);
    Scope::sync();
  }
  template <class Scope, class T>
  TUTTI_INLINE static void copy_strided(T* to, const T* from, long long to_stride, long long from_stride, u64 count) {
    Scope::sync();
    for (long long at = Scope::rank(); u64(at) < count; at += Scope::size())
      to[at * to_stride] = from[at * from_stride];
    Scope::sync();
  }
};

}  // namespace tutti
