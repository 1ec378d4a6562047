// The verbs of shmem_host.h for kernels, over tutti.cuh. Each takes a scope, and its size or type as a constant.
#ifndef TUTTI_SHMEM_DEVICE_CUH
#define TUTTI_SHMEM_DEVICE_CUH
#include "../tutti.cuh"

// NVSHMEM's calls take no handle, so the library leaves one here. The library's `Teams::table` has its bytes.
struct tutti_shmem_device_state {
  tutti::Team world;
  // By their numbers. The last is no team.
  const tutti::Team* teams;
};

// Where device code is linked there is one for all of it, and otherwise one for each file.
extern "C" {
#if defined(__CUDACC_RDC__)
inline __constant__ tutti_shmem_device_state tutti_shmem_state;
#elif defined(__CUDACC_RTC__)
__constant__ tutti_shmem_device_state tutti_shmem_state;
#else
static __constant__ tutti_shmem_device_state tutti_shmem_state;
#endif
}

namespace tutti::shmem {
namespace {

#ifndef __CUDACC_RTC__
// The library finds the file's other kernels by it.
__global__ void empty_kernel() {}

struct Enrolment {
  static void* locate() {
    void* address = nullptr;
    // The program must not find our error as its last.
    if (cudaGetSymbolAddress(&address, tutti_shmem_state) != cudaSuccess) cudaGetLastError();
    if (!address) return nullptr;
    cudaFunction_t kernel;
    if (cudaGetFuncBySymbol(&kernel, (const void*)empty_kernel) == cudaSuccess) tutti_shmem_load_kernels(kernel);
    else cudaGetLastError();
    return address;
  }
  Enrolment() { tutti_shmem_enrol(locate); }
  ~Enrolment() { tutti_shmem_withdraw(locate); }
} enrolment;
#endif

TUTTI_INLINE const Heap& heap() { return tutti_shmem_state.world.heap; }

TUTTI_INLINE Team team_of(int number) {
  return number == 0 ? tutti_shmem_state.world : tutti_shmem_state.teams[min(u32(number), u32(TUTTI_SHMEM_MOST_TEAMS))];
}

TUTTI_INLINE int rank(int team) { return team_of(team).size() ? team_of(team).rank() : -1; }
TUTTI_INLINE int size(int team) { return team_of(team).size() ? team_of(team).size() : -1; }
TUTTI_INLINE int translate(int team, int rank, int other) { return team_of(other).rank_of(team_of(team).pe(rank)); }
TUTTI_INLINE void* peer(const void* object, int pe) { return heap().peer(const_cast<char*>(static_cast<const char*>(object)), pe); }

template <int bytes> using Element = typename Sized<bytes>::Bits;

template <class Scope, int bytes>
TUTTI_INLINE int collective(int kind, int number, void* dest, const void* source, u64 count, int root) {
  auto* to = static_cast<Element<bytes>*>(dest);
  auto* from = static_cast<const Element<bytes>*>(source);
  Team team = team_of(number);
  if (kind == TUTTI_SHMEM_BARRIER) return !team.barrier<Scope>();
  if (kind == TUTTI_SHMEM_BROADCAST) return !team.broadcast<Scope>(to, from, count, root);
  return !(kind == TUTTI_SHMEM_FCOLLECT ? team.all_gather<Scope>(to, from, count) : team.all_to_all<Scope>(to, from, count));
}

template <class Scope, int how>
TUTTI_INLINE int reduce(int scatters, int number, void* dest, const void* source, u64 count) {
  return !team_of(number).reduce<Scope, DType(how / 16), Op(how % 16)>(scatters ? Team::REDUCE_SCATTER : Team::ALL_REDUCE, Address(dest), Address(source), count);
}

// Of pairs of a value and a place, keeps the greatest value, with the least place that has it.
struct Locating {
  static constexpr bool REDUCES = true, CAN_MULTICAST = false;
  struct Pair { double value, place; };
  struct Reduction {
    template <class Scope>
    TUTTI_INLINE static void run(Operands from, u64 bytes) {
      for (u64 at = Scope::rank() * sizeof(Pair); at < bytes; at += Scope::size() * sizeof(Pair)) {
        Pair best = global<Pair>(from.source(0).at + at);
        for (int rank = 1; rank < from.count; ++rank) {
          Pair next = global<Pair>(from.source(rank).at + at);
          if (next.value > best.value || (next.value == best.value && next.place < best.place)) best = next;
        }
        global<Pair>(from.to + at) = best;
      }
    }
  };

  template <class Scope>
  TUTTI_INLINE static int reduce(int number, void* dest, const void* source, u64 count) {
    Team team = team_of(number).with(Algorithm::Push);
    Spans all = team.shards(bytes_of(count, sizeof(Pair)), false);
    return !team.run<Scope, Locating>(Team::sign(Team::ALL_REDUCE, all.len, DType::U8, u8(Op::Max)), {Address(dest), Address(source), all, all}, 8);
  }
};

template <class Scope, int bytes>
TUTTI_INLINE int copy(int gets, void* dest, const void* source, long long dest_stride, long long source_stride, u64 count, int pe) {
  auto* to = static_cast<Element<bytes>*>(dest);
  auto* from = static_cast<const Element<bytes>*>(source);
  if (dest_stride == 1 && source_stride == 1) return !(gets ? heap().get<Scope>(to, from, count, pe) : heap().put<Scope>(to, from, count, pe));
  if (gets) return !heap().get_strided<Scope>(to, from, dest_stride, source_stride, count, pe);
  return !heap().put_strided<Scope>(to, from, dest_stride, source_stride, count, pe);
}

TUTTI_INLINE bool is_signal(int op) { return op == NVSHMEM_SIGNAL_SET || op == NVSHMEM_SIGNAL_ADD || heap().refuse(FaultKind::BadOperator, op); }
TUTTI_INLINE Atomic atomic_of(int op) { return op == NVSHMEM_SIGNAL_SET ? Atomic::Set : Atomic::Add; }

template <class Scope, int bytes>
TUTTI_INLINE int put_signal(void* dest, const void* source, u64 count, uint64_t* flag, u64 value, int op, int pe) {
  auto* from = static_cast<const Element<bytes>*>(source);
  return !(is_signal(op) && heap().put_signal<Scope>(static_cast<Element<bytes>*>(dest), from, count, flag, atomic_of(op), value, pe));
}

template <class Scope, int>
TUTTI_INLINE void signal(uint64_t* flag, u64 value, int op, int pe) {
  if (is_signal(op)) heap().signal(flag, atomic_of(op), value, pe);
}

template <class Scope, int bytes>
TUTTI_INLINE void store(void* dest, u64 bits, int pe) { heap().store(static_cast<Element<bytes>*>(dest), Element<bytes>(bits), pe); }

template <class Scope, int bytes>
TUTTI_INLINE u64 load(const void* source, int pe) { return heap().load(static_cast<const Element<bytes>*>(source), pe); }

template <class Scope, int bytes>
TUTTI_INLINE u64 atomic(const void* word, int op, u64 operand, u64 expected, int pe) {
  return heap().atomic(static_cast<Element<bytes>*>(const_cast<void*>(word)), Atomic(op), Element<bytes>(operand), pe, Element<bytes>(expected));
}

template <class Scope, int>
TUTTI_INLINE void quiet(int) { heap().quiet(); }

// The words of a wait or a test on several. Word i is skipped if its status is set, and compared with `values[i * step]`.
template <class Word>
struct Watch {
  const Word* words;
  u64 count;
  const int* status;
  int compare;
  const Word* values;
  u64 step;

  TUTTI_INLINE bool skips(u64 index) const { return status && status[index]; }
  TUTTI_INLINE bool holds(u64 index) const { return heap().test(words + index, Compare(compare), values[index * step]); }

  TUTTI_INLINE int all(bool waits) const {
    for (u64 index = 0; index < count; ++index)
      if (!skips(index) && !(waits ? heap().wait([&] { return holds(index); }) : holds(index))) return 0;
    return 1;
  }

  // Lists at most `most` of those that hold.
  TUTTI_INLINE size_t some(bool waits, size_t* indices, size_t most = ~size_t(0)) const {
    size_t found = 0;
    heap().wait([&] {
      bool has_any = false;
      for (u64 index = 0; index < count && found < most; ++index)
        if (!skips(index) && (has_any = true, holds(index))) indices[found++] = index;
      return found || !has_any || !waits;
    });
    return found;
  }

  TUTTI_INLINE size_t any(bool waits) const {
    size_t index = ~size_t(0);
    return some(waits, &index, 1), index;
  }
};

}  // namespace
}  // namespace tutti::shmem
#endif
