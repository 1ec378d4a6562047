// The kernels of in_kernels.rs. Each takes the same arguments. `words` is zeroed, and has room for 64 Ki of them.
#include "tutti.cuh"

using namespace tutti;

// Counts what is wrong in words[0], and that the kernel got to its end in words[1].
struct Checker {
  u64* words;
  __device__ void operator()(bool holds) const {
    if (!holds) atomicAdd(words, 1ull);
  }
  __device__ void finish() const {
    if (Block::rank() == 0) words[1] = 1;
  }
};

__device__ u32 value_of(int pe, int round, int index) { return 1000003u * pe + 1009 * round + index + 1; }

template <class Scope>
__device__ void one_sided(const Heap& heap, u64* words, int rounds) {
  constexpr int LEN = 3001;
  Checker check{words};
  int me = heap.pe(), next = (me + 1) % heap.pes(), previous = (me + heap.pes() - 1) % heap.pes();
  u64 *come = words + 2, *taken = words + 3, *total = words + 4;
  u32 *source = reinterpret_cast<u32*>(words + 8), *inbox = source + LEN, *spread = inbox + LEN,
      *copy = spread + 3 * LEN;
  // The host has said in words[6] whether that PE is on this one.
  const u32* theirs = heap.peer(source, previous);
  check(bool(theirs) == bool(words[6]));
  for (int round = 1; round <= rounds; ++round) {
    check(heap.wait_until(taken, Compare::GreaterOrEqual, round - 1));
    for (int at = Scope::rank(); at < LEN; at += Scope::size()) source[at] = value_of(me, round, at);
    check(heap.put_strided<Scope>(spread + 3 * LEN - 1, source, -3, 1, LEN, next));
    check(heap.put_signal<Scope>(inbox, source, LEN, come, Atomic::Add, 1, next));
    u64 seen = 0;
    check(heap.wait_until(come, Compare::Equal, round, &seen) && seen == round);
    check(heap.get_strided<Scope>(copy, spread + 2, 1, 3, LEN, me));
    for (int at = Scope::rank(); at < LEN; at += Scope::size())
      check(inbox[at] == value_of(previous, round, at) && copy[LEN - 1 - at] == inbox[at] && !spread[3 * at] &&
            !spread[3 * at + 1]);
    // The previous PE leaves its source alone until this one has taken its data.
    check(heap.get<Scope>(copy, source, LEN, previous));
    for (int at = Scope::rank(); at < LEN; at += Scope::size())
      check(copy[at] == inbox[at] && heap.load(source + at, previous) == inbox[at] &&
            (!theirs || theirs[at] == inbox[at]));
    heap.atomic(total, Atomic::Add, 1, 0);
    Scope::sync();
    if (Scope::rank() == 0) heap.signal(taken, Atomic::Set, round, previous);
  }
  check(heap.wait_until(taken, Compare::Equal, rounds));
  if (me == 0) check(heap.wait_until(total, Compare::Equal, u64(rounds) * heap.pes() * Scope::size()));
  check(!heap.peer(source, heap.pes()) && !heap.peer(words - 1000000, 0));
  if (Scope::rank() == 0) {
    int* word = reinterpret_cast<int*>(words + 5);
    heap.store(word, -5, next);
    heap.fence();
    check(heap.atomic(word, Atomic::And, ~1, next) == -5 && heap.atomic(word, Atomic::Or, 4, next) == -6);
    check(heap.atomic(word, Atomic::Xor, 8, next) == -2 && heap.atomic(word, Atomic::CompareSwap, 7, next, 3) == -10);
    check(heap.atomic(word, Atomic::CompareSwap, -70, next, -10) == -10 &&
          heap.atomic(word, Atomic::Fetch, 0, next) == -70);
    check(heap.wait_until(word, Compare::Equal, -70));
    const bool holds[3][6] = {{0, 1, 1, 0, 0, 1}, {1, 0, 0, 1, 0, 1}, {0, 1, 0, 1, 1, 0}};
    const int values[3] = {-71, -70, 1};
    for (int at = 0; at < 18; ++at) check(heap.test(word, Compare(at % 6), values[at / 6]) == holds[at / 6][at % 6]);
  }
  check.finish();
}

extern "C" __global__ void __launch_bounds__(256) put_and_get(const Team team, u64* words, int rounds) {
  if (blockDim.x == 1) one_sided<Thread>(team.heap, words, rounds);
  else if (blockDim.x <= 32) one_sided<Warp>(team.heap, words, rounds);
  else one_sided<Block>(team.heap, words, rounds);
}

// PE 0 takes a put or an atomic of the last PE, and clears what that has written. A second go at it would show.
extern "C" __global__ void __launch_bounds__(256) take_and_clear(const Team team, u64* words, int is_atomic) {
  const Heap& heap = team.heap;
  const int len = is_atomic ? 1 : 5000;
  u64* data = words + 8;
  Checker check{words};
  if (heap.pe() == heap.pes() - 1) {
    for (int at = Block::rank(); at < len; at += Block::size()) data[at] = value_of(0, 0, at);
    if (!is_atomic) check(heap.put<Block>(data, data, len, 0));
    else if (Block::rank() == 0) check(heap.atomic(data, Atomic::Add, data[0], 0) == 0);
    if (Block::rank() == 0) heap.signal(words + 2, Atomic::Add, 1, 0);
  }
  if (heap.pe() == 0) check(heap.wait_until(words + 2, Compare::Equal, 1));
  for (int at = Block::rank(); heap.pe() == 0 && at < len; at += Block::size())
    check(data[at] == value_of(0, 0, at)), data[at] = 0;
  check.finish();
}

// Collectives of changing sizes and algorithms follow each other with nothing in between, and reuse their buffers at
// once.
extern "C" __global__ void __launch_bounds__(256) back_to_back(const Team team, u64* words, int rounds) {
  Checker check{words};
  int me = team.rank(), members = team.size();
  u32 *source = reinterpret_cast<u32*>(words + 8), *dest = source + 32768;
  for (int round = 0; round < rounds; ++round) {
    int len = round * 577 % (32768 / members), root = round % members;
    Team now = team.with(Algorithm(round / 3 % 4));
    for (int at = Block::rank(); at < len * members; at += Block::size()) source[at] = value_of(me, round, at);
    if (round % 7 == me) __nanosleep(20000);
    check(round % 3 == 0   ? now.reduce_scatter<Op::Sum, Block>(dest, source, len)
          : round % 3 == 1 ? now.all_to_all<Block>(dest, source, len)
                           : now.broadcast<Block>(dest, source, len, root));
    for (int at = Block::rank(); at < (round % 3 == 1 ? len * members : len); at += Block::size()) {
      u32 sum = 0;
      for (int rank = 0; rank < members; ++rank) sum += value_of(rank, round, me * len + at);
      check(dest[at] == (round % 3 == 0   ? sum
                         : round % 3 == 1 ? value_of(at / len, round, me * len + at % len)
                                          : value_of(root, round, at)));
    }
    __syncthreads();
  }
  for (int pe = -1; pe <= team.heap.pes(); ++pe) check(team.rank_of(pe) < 0 || team.pe(team.rank_of(pe)) == pe);
  check(team.rank_of(team.heap.pe()) == me && team.pe(members) == -1);
  check.finish();
}

// PE 1 makes a mistake, and the others a good call. Then all make further calls, which must not wait.
extern "C" __global__ void __launch_bounds__(256) blunder(const Team team, u64* words, int mistake) {
  const Heap& heap = team.heap;
  u32 *source = reinterpret_cast<u32*>(words + 8), *dest = source + 32768, local = 0;
  switch (heap.pe() == 1 ? mistake : -1) {
    case 0: heap.put<Block>(&local, source, 1, 0); break;
    case 1: heap.get<Block>(dest, source, 1 << 30, 0); break;
    case 2: heap.store(dest, 1, heap.pes()); break;
    case 3: heap.atomic(reinterpret_cast<u64*>(dest + 1), Atomic::Add, 1, 0); break;
    case 4: team.broadcast<Block>(dest, source, 1, -1); break;
    case 5: team.all_to_all<Block>(source + 1, source, 4); break;
    case 6: heap.wait_until(dest, Compare(9), 0); break;
    case 7: team.reduce_scatter<Op::Sum, Block>(dest, source, 101); break;
    case 8: team.barrier<Block>(); break;
    case 9: team.with(Algorithm::Direct).reduce_scatter<Op::Sum, Block>(dest, source, 100); break;
    case 10: return;
    case 12: heap.atomic(reinterpret_cast<float*>(dest), Atomic::Add, 1.0f, 0); break;
    default: team.with(Algorithm::Push).reduce_scatter<Op::Sum, Block>(dest, source, 100);
  }
  Checker check{words};
  check(!team.barrier<Block>() && !heap.wait_until(words + 2, Compare::Equal, 1));
  check.finish();
}

// Sums whose result depends on the order, in `words[8..]`: of floats, and of their products, which no switch makes.
extern "C" __global__ void __launch_bounds__(256) order_of_sums(const Team team, u64* words, int algorithm) {
  float *sums = reinterpret_cast<float*>(words + 8), *source = sums + 256;
  for (int at = Block::rank(); at < 64; at += Block::size())
    source[at] = team.rank() == 0 ? 1e8f : team.rank() == 1 ? -1e8f : 1;
  Team chosen = team.with(Algorithm(algorithm));
  Checker check{words};
  check(chosen.all_reduce<Op::Sum, Block>(sums, source, 64) && chosen.all_reduce<Op::Sum, Block>(sums + 64, source, 1));
  check(chosen.all_reduce<Op::Product, Block>(sums + 128, source, 64));
  check.finish();
}
