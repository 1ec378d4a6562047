// The fused kernel. A block sums one row with the same block of each peer, in packets, and goes on with the sum in its
// registers.
//
// In one shot every rank sums all of the row. In two, each sums a slice and sends that on. A block's inbox has two
// halves, which its calls use in turn: no rank gets a sum before all have sent, and so have left the other half. Each
// call writes every packet of its half, so none grows old enough to pass for new.

// It mirrors the type in src/norm/gpu.rs, which documents the fields.
struct Arguments {
  Norm norm;
  Address scratch;
  u64 rank_stride;
  u32 block_stride, ranks, slice, has_two_shots;
};

constexpr u32 RESIDENT_BLOCKS = 1;
constexpr int RANKS = MAX_RANKS < MOST_RANKS ? MAX_RANKS : MOST_RANKS;

// A block's scratch opens with the number of its calls so far.
constexpr u32 HALVES_AT = 128;

template <class Caller>
struct RowExchange {
  const Caller caller;
  const Arguments& arguments;
  // This rank's half for this round. Each peer's is at the same place in its scratch.
  const Address half;
  const u32 round;

  TUTTI_INLINE int me() const { return caller.me; }
  TUTTI_INLINE bool is_peer(int rank) const { return rank < arguments.ranks && rank != me(); }
  TUTTI_INLINE int owner_of(u32 index) const { return arguments.has_two_shots ? index / arguments.slice : me(); }

  // A slot has the two packets of a vector. Those of a warp's slots take turns, so that its accesses are contiguous.
  static constexpr u32 SECOND_PACKET = WARP_THREADS * sizeof(Packet);
  TUTTI_INLINE Address slot(int rank, u32 number) const {
    const u32 lane = number % WARP_THREADS;
    return half + (rank - me()) * arguments.rank_stride + (2 * (number - lane) + lane) * sizeof(Packet);
  }
  // A half has a slice from each rank, and then the sums.
  TUTTI_INLINE u32 term_slot(int from, u32 index) const { return from * arguments.slice + index % arguments.slice; }
  TUTTI_INLINE u32 sum_slot(u32 index) const { return arguments.ranks * arguments.slice + index; }

  TUTTI_INLINE void post(Address to, Vector vector) const {
    const auto halves = bit_cast<Array<u64, 2>>(vector);
    send(to, Packet::of(halves.at[0], round));
    send(to + SECOND_PACKET, Packet::of(halves.at[1], round));
  }

  TUTTI_INLINE void post_to_all(u32 number, Vector vector) const {
#pragma unroll
    for (int rank = 0; rank < RANKS; ++rank)
      if (is_peer(rank)) post(slot(rank, number), vector);
  }

  TUTTI_INLINE bool has_come(Address from, Vector& vector) const {
    const Packet low = peek(from), high = peek(from + SECOND_PACKET);
    vector = bit_cast<Vector>(Array<u64, 2>{low.data(), high.data()});
    return low.is_of(round) & high.is_of(round);
  }

  // A poll takes most of a microsecond, so a thread makes as many together as it has registers for. A branch would keep
  // them apart, so it also makes some that it does not need.
  static constexpr int SUMS_AT_ONCE = VECTORS <= 4 ? VECTORS : 1, TERMS_AT_ONCE = RANKS == 2 ? SUMS_AT_ONCE : 1;

  TUTTI_INLINE u32 vectors() const { return divide_up(arguments.norm.width, VECTOR_ELEMENTS); }
  TUTTI_INLINE bool is_own(u32 index) const { return index < vectors() && owner_of(index) == me(); }
  TUTTI_INLINE static u32 index_of(int own) { return own * THREADS + threadIdx.x; }
  TUTTI_INLINE u32 polled_index(int own) const { return min(index_of(own), vectors() - 1); }

  // Replaces those of some vectors that this rank sums by the ranks' sum. This and the next return false if the
  // communicator fails first.
  TUTTI_INLINE bool sum_terms(int first, Vectors& row) const {
    if (!is_own(index_of(first))) return true;
    Vector of_peers[TERMS_AT_ONCE][RANKS - 1];
    const bool are_here = wait_until(caller, [&] {
      int missing = NOBODY;
#pragma unroll
      for (int at = 0; at < TERMS_AT_ONCE; ++at)
#pragma unroll
        for (int peer = 0; peer < RANKS - 1; ++peer) {
          const int last = min(peer, int(arguments.ranks) - 2), rank = last + (last >= me());
          missing =
              has_come(slot(me(), term_slot(rank, polled_index(first + at))), of_peers[at][peer]) ? missing : rank;
        }
      return missing;
    });
#pragma unroll
    for (int at = 0; at < TERMS_AT_ONCE; ++at) {
      if (!is_own(index_of(first + at))) continue;
      Vector &own = row.at[first + at], terms[RANKS];
#pragma unroll
      for (int rank = 0; rank < RANKS; ++rank) {
        terms[rank] = own;
        if (rank < RANKS - 1 && rank < me()) terms[rank] = of_peers[at][rank];
        if (rank > 0 && rank > me()) terms[rank] = of_peers[at][rank - 1];
      }
      own = reduce_batch<F, Combine::Sum>(terms, Tree<RANKS>{0, int(arguments.ranks)}, 0, [](WideWord<F>&) {});
      if (are_here && arguments.has_two_shots) post_to_all(sum_slot(index_of(first + at)), own);
    }
    return are_here;
  }

  // The same for those that other ranks sum.
  TUTTI_INLINE bool receive_sums(int first, Vectors& row) const {
    auto is_awaited = [&](int at) { return index_of(first + at) < vectors() && !is_own(index_of(first + at)); };
    int owners[SUMS_AT_ONCE];
#pragma unroll
    for (int at = 0; at < SUMS_AT_ONCE; ++at) owners[at] = is_awaited(at) ? owner_of(index_of(first + at)) : NOBODY;
    Vector sums[SUMS_AT_ONCE];
    const bool are_here = wait_until(caller, [&] {
      int missing = NOBODY;
#pragma unroll
      for (int at = 0; at < SUMS_AT_ONCE; ++at)
        missing =
            max(missing, has_come(slot(me(), sum_slot(polled_index(first + at))), sums[at]) ? NOBODY : owners[at]);
      return missing;
    });
#pragma unroll
    for (int at = 0; at < SUMS_AT_ONCE; ++at)
      if (owners[at] != NOBODY) row.at[first + at] = sums[at];
    return are_here;
  }

  TUTTI_INLINE bool all_reduce(Vectors& row) const {
    for_each_vector([&](int own, u32 index) {
      if (index >= vectors()) return;
      if (!arguments.has_two_shots) post_to_all(term_slot(me(), index), row.at[own]);
      else if (!is_own(index)) post(slot(owner_of(index), term_slot(me(), index)), row.at[own]);
    });
    bool is_well = true;
#pragma unroll
    for (int first = 0; first < VECTORS; first += TERMS_AT_ONCE) is_well = is_well && sum_terms(first, row);
#pragma unroll
    for (int first = 0; first < VECTORS; first += SUMS_AT_ONCE)
      is_well = is_well && (!arguments.has_two_shots || receive_sums(first, row));
    return Threads::all(is_well);
  }
};

template <class Caller>
TUTTI_INLINE void run(Caller caller, const Arguments& arguments, u32 token, u32) {
  const Address scratch = arguments.scratch + u64(token) * arguments.block_stride;
  const u32 round = global<volatile u32>(scratch) + 1, half_bytes = (arguments.block_stride - HALVES_AT) / 2;
  Vectors row = load_all(Row::of(arguments.norm.input, token, arguments.norm.width));
  const Normalizer normalizer{arguments.norm, token};
  if (!RowExchange<Caller>{caller, arguments, scratch + HALVES_AT + round % 2 * half_bytes, round}.all_reduce(row)) {
    if (threadIdx.x == 0) give_up(caller);
    return;
  }
  // The peers' blocks are resident by now, so the next kernel cannot take their place.
  admit_next_kernel();
  if (threadIdx.x == 0) global<volatile u32>(scratch) = round;
  normalizer.finish(row);
}
