// The kernel of a call across hosts. It holds the call's place in its stream, and does the copies and reductions
// that the rank's proxy thread asks for, until that ends the call. proxy/proxy_kernel.rs has the other side, and
// the layout.
//
// The blocks take the commands in turn. They never wait for each other: the proxy orders them.
#include "comm/calls.cuh"
#include "comm/custom.cuh"
#include "prims/wait.cuh"

using namespace tutti;

struct ProxyArgument {
  Address arrival, block_words, commands, claims;
  u64 me, entry, number;
};

// A branch of a reduction, in rank order. After it, so many finished subtrees to its left are joined to it.
struct Leaf {
  u64 bits;

  TUTTI_INLINE Address start() const { return bits & ~0ull >> 7; }
  TUTTI_INLINE u32 joins() const { return bits >> 57 & 63; }
  TUTTI_INLINE bool is_wide() const { return bits >> 63; }
};

struct Command {
  static constexpr u32 LEAVES = 8;
  enum Kind : u32 { END, COPY, STRIDED_COPY, SCALE, REDUCE, REDUCE_ROOT };
  Address to, from;
  u64 count;
  long long to_stride, from_stride;
  Kind kind;
  u32 element_bytes, leaves, divisor;
  u64 skipped;
  Leaf first_leaves[LEAVES];
};

constexpr u32 COMMAND_WORDS = sizeof(Command) / sizeof(u32);

// A block's copy of a reduction's first leaves. A long list lies in host memory, and each element needs it all.
constexpr u32 NEAR_LEAVES = 128;
TUTTI_INLINE Leaf* near_leaves() {
  __shared__ Leaf leaves[NEAR_LEAVES];
  return leaves;
}

// Partial results travel as `Kept`, with their bits still flipped.
template <class F, class Kept>
struct BuiltIn {
  using Bits = typename F::Element;
  using Value = typename F::Wide;
  using Word = typename F::Word;
  static constexpr int GROUP = 32 / sizeof(Value);
  const DeviceOp& how;

  TUTTI_INLINE Word flip() const {
    return how.combine == Combine::Min || how.combine == Combine::And ? Word(how.flip) : 0;
  }

  TUTTI_INLINE Value load(Leaf leaf, u64 index) const {
    if (leaf.is_wide()) return global<Kept>(leaf.start() + index * sizeof(Kept));
    return F::widen(global<Bits>(leaf.start() + index * sizeof(Bits)) ^ flip(), 0);
  }

  TUTTI_INLINE Value join(Value left, Value right) const {
    if constexpr (!F::IS_FLOAT) {
      if (how.combine == Combine::And) return combine<Combine::And>(left, right);
      if (how.combine == Combine::Xor) return combine<Combine::Xor>(left, right);
    }
    if constexpr (IS_FNUZ<F>)
      if (how.combine == Combine::Max) return combine<Combine::Max>(left, right);
    if (how.combine == Combine::Min) return combine<Combine::Min>(left, right);
    return how.combine == Combine::Sum ? combine<Combine::Sum>(left, right) : combine<Combine::Product>(left, right);
  }

  TUTTI_INLINE void store(const Command& command, u64 index, Value value) const {
    if (command.kind == Command::SCALE) value *= F::widen(Word(how.own_scalar()), 0);
    if (command.kind != Command::REDUCE_ROOT) return void(global<Kept>(command.to + index * sizeof(Kept)) = value);
    Value elements[F::ELEMENTS] = {command.divisor ? F::divide(value, command.divisor, how.is_signed) : value};
    if constexpr (F::CAN_WIDEN)
      if (how.widens)
        return void(global<u32>(command.to + index * sizeof(u32)) = bit_cast<u32>(elements[0]) ^ (flip() & 0x80000000));
    global<Bits>(command.to + index * sizeof(Bits)) = F::narrow(elements) ^ flip();
  }
};

#ifdef ELEMENT_BYTES
struct Custom {
  using Value = Stored;
  static constexpr int GROUP = sizeof(Value) < 32 ? 32 / sizeof(Value) / (sizeof(Value) < 4 ? 4 : 1) : 1;

  TUTTI_INLINE Value load(Leaf leaf, u64 index) const { return global<Value>(leaf.start() + index * sizeof(Value)); }
  TUTTI_INLINE Value join(const Value& left, const Value& right) const { return combine_stored(left, right); }
  TUTTI_INLINE void store(const Command& command, u64 index, const Value& value) const {
    global<Value>(command.to + index * sizeof(Value)) = value;
  }
};
#endif

template <class Reduction>
TUTTI_OUTLINE void reduce_branches(const Command& command, Reduction reduction) {
  constexpr int GROUP = Reduction::GROUP, MOST_LEVELS = 16;
  struct Values {
    typename Reduction::Value at[GROUP];
  };
  const u64 end = command.skipped + command.count;
#pragma unroll 1
  for (u64 first = command.skipped + threadIdx.x; first < end; first += GROUP * THREADS) {
    auto each = [&](auto body) {
#pragma unroll
      for (int i = 0; i < GROUP; ++i)
        if (first + i * THREADS < end) body(i, first + i * THREADS);
    };
    Values waiting[MOST_LEVELS], latest = {};
    int levels = 0;
#pragma unroll 1
    for (u32 number = 0; number < command.leaves; ++number) {
      if (number) waiting[levels++] = latest;
      Leaf leaf = number < NEAR_LEAVES ? near_leaves()[number] : global<Leaf>(command.from + number * sizeof(Leaf));
      each([&](int i, u64 index) { latest.at[i] = reduction.load(leaf, index); });
#pragma unroll 1
      for (u32 joins = leaf.joins(); joins; --joins) {
        const Values& left = waiting[--levels];
        each([&](int i, u64) { latest.at[i] = reduction.join(left.at[i], latest.at[i]); });
      }
    }
    each([&](int i, u64 index) { reduction.store(command, index, latest.at[i]); });
  }
}

TUTTI_INLINE void reduce_any(const Command& command, const DeviceOp& how) {
#ifdef ELEMENT_BYTES
  reduce_branches(command, Custom{});
#else
  with_format<true>(how.format, [&](auto format) {
    using F = decltype(format);
    if constexpr (IS_BITWISE<F>) {
      // Their elements may be of any size.
      Command bytes = command;
      bytes.count *= command.element_bytes, bytes.skipped *= command.element_bytes;
      reduce_branches(bytes, BuiltIn<Integer<u32, 8>, u8>{how});
    } else if constexpr (F::IS_FLOAT) {
      reduce_branches(command, BuiltIn<F, typename F::Wide>{how});
    } else {
      reduce_branches(command, BuiltIn<F, typename F::Element>{how});
    }
  });
#endif
}

TUTTI_INLINE void perform(const Command& command, const DeviceOp& how) {
  if (command.kind == Command::COPY) {
    copy_bytes<Block>(command.to, command.from, command.count);
  } else if (command.kind == Command::STRIDED_COPY) {
    for (u64 index = threadIdx.x; index < command.count; index += THREADS)
      copy_bytes<Thread>(command.to + index * command.to_stride * command.element_bytes,
                         command.from + index * command.from_stride * command.element_bytes, command.element_bytes);
  } else if (command.kind != Command::END) {
    if (threadIdx.x < min(command.leaves, NEAR_LEAVES))
      near_leaves()[threadIdx.x] = threadIdx.x < Command::LEAVES ? command.first_leaves[threadIdx.x]
                                                                 : global<Leaf>(command.from + threadIdx.x * sizeof(Leaf));
    __syncthreads();
    reduce_any(command, how);
  }
}

// One warp waits for a command, and returns whether it came before the proxy had stopped. Each of its words lies below
// its number, so one read across the bus brings the command and its arrival. Many blocks would fill the bus with such
// reads, so they wait on the first word alone.
TUTTI_INLINE bool fetch(Address commands, Address stop, u64 number, u32* words) {
  static_assert(COMMAND_WORDS <= WARP_THREADS);
  const Address at = commands + (number % COMMANDS * COMMAND_WORDS + threadIdx.x) * sizeof(u64);
  for (u32 polls = 1, wanted = COMMAND_WORDS;; ++polls, sleep_nanoseconds(64)) {
    const u64 found = threadIdx.x < wanted ? global<volatile u64>(at) : ~(number + 1) << 32;
    const bool is_here = u32(found >> 32) == u32(number + 1);
    if (is_here) words[threadIdx.x] = u32(found);
    if (warp_all(is_here || threadIdx.x >= COMMAND_WORDS)) return acquire(MemoryScope::System), true;
    if (polls % 64 == 0 && warp_any(global<volatile u64>(stop))) return acquire(MemoryScope::System), false;
    wanted = gridDim.x == 1 || warp_any(is_here) ? COMMAND_WORDS : 1;
  }
}

extern "C" __global__ void TUTTI_LAUNCH_BOUNDS(THREADS, 2)
    tutti_kernel(const __grid_constant__ Comm comm, const __grid_constant__ ProxyArgument proxy_argument,
                 const __grid_constant__ DeviceOp how) {
  __shared__ Command command;
  wait_for_stream();
  CallerIn<Comm> caller = {comm, proxy_argument.number, int(proxy_argument.me)};
  u32& claim = global<u32>(proxy_argument.claims + blockIdx.x * sizeof(u32));
  const Address own_words = proxy_argument.block_words + blockIdx.x * 2 * CACHE_LINE, stop = own_words + CACHE_LINE;
  volatile u64& progress = global<u64>(own_words);
  u64 number = 0;
  bool may_start = true;
  if (threadIdx.x == 0) {
    // The commands of a call that has failed are not for a later kernel. A block that has stopped keeps its claim.
    may_start = !global<volatile u64>(stop) && comm.head(caller.me).condition != Condition::Closed,
    number = progress;
    if (may_start && atomicExch(&claim, 1))
      report(caller, FaultKind::Overlap, [](volatile Fault&) {}), may_start = false;
    if (may_start && blockIdx.x == 0) global<volatile u64>(proxy_argument.arrival) = proxy_argument.entry;
  }
  number = Block::share(number);
  may_start = Block::all(may_start);
  while (may_start &&
         Block::all(threadIdx.x >= WARP_THREADS || fetch(proxy_argument.commands, stop, number, reinterpret_cast<u32*>(&command)))) {
    bool is_last = command.kind == Command::END;
    // The last one has the number of the next kernel's first.
    number = is_last ? command.count + blockIdx.x : number + gridDim.x;
    perform(command, how);
    finish_stores();
    __syncthreads();
    if (threadIdx.x == 0 && is_last) claim = 0;
    else if (threadIdx.x == 0) release(MemoryScope::System);
    if (threadIdx.x == 0) progress = number;
    if (is_last) return;
  }
  if (threadIdx.x == 0) give_up(caller);
}

#include "abi.cuh"
