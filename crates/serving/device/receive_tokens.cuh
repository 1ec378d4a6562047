// The steps of a dispatch that come after the ranks meet: a counting sort of the choices, and the copies of their rows.
//
// With few tokens, the time is that of one warp's instructions, and with many that of a multiprocessor's.

// The choices in an inbox, in order: by their ranks, then their tokens, and then their places among a token's ids. A
// token has a power of two of indices, which spares a division.
struct Choices {
  const Exchange& exchange;
  u32 turn;
  // For each rank, how many tokens have come from the lower ones.
  const u32* before;

  struct Choice {
    // Its expert among this rank's, if it is below their number.
    u32 expert;
    u32 origin, record;
  };

  TUTTI_INLINE u32 count() const { return before[exchange.layout.ranks] << exchange.layout.choice_bits; }

  TUTTI_INLINE Choice at(u32 index) const {
    const Layout& layout = exchange.layout;
    const u32 arrival = index >> layout.choice_bits, choice = index - (arrival << layout.choice_bits);
    if (choice >= layout.top_k) return {NONE};
    u32 source = 0;
#pragma unroll 1
    for (u32 left = layout.ranks; left > 1; left -= left / 2)
      source += before[source + left / 2] <= arrival ? left / 2 : 0;
    const u32 number = layout.is_direct() ? source * layout.max_tokens + arrival - before[source] : arrival;
    const Address record = exchange.incoming(number, turn);
    const u32 token = source * layout.max_tokens + min(exchange.trailer(record, 0), layout.max_tokens - 1);
    return {exchange.trailer(record, 1 + choice) - layout.rank * layout.local_experts, token * layout.top_k + choice,
            number};
  }
};

// One warp writes the sum of the numbers before each of so many, and then that of all.
template <class NumberAt>
TUTTI_INLINE void exclusive_scan(u32* sums, u32 count, NumberAt number_at) {
  u32 total = 0;
#pragma unroll 1
  for (u32 first = 0; first < count; first += WARP_THREADS) {
    const u32 index = first + FullWarp::rank();
    u32 sum = index < count ? number_at(index) : 0, before = total;
#pragma unroll
    for (int gap = 1; gap < WARP_THREADS; gap *= 2) {
      const u32 other = warp_exchange(sum, gap);
      before += FullWarp::rank() & gap ? other : 0;
      sum += other;
    }
    if (index < count) sums[index] = before;
    total += sum;
  }
  if (FullWarp::rank() == 0) sums[count] = total;
}

TUTTI_INLINE Choices choices_in_inbox(const Exchange& exchange, u32 turn) {
  __shared__ u32 before[MOST_RANKS + 1];
  const Layout& layout = exchange.layout;
  if (threadIdx.x < WARP_THREADS)
    exclusive_scan(before, layout.ranks, [&](u32 rank) { return layout.count_from(rank, layout.max_tokens, turn); });
  Threads::sync();
  return {exchange, turn, before};
}

// Those of some threads of the warp that have this thread's value, if that is below `limit`.
TUTTI_INLINE u64 threads_with_same(u32 value, u32 limit, u64 threads) {
#pragma unroll
  for (u32 bit = 1; bit < MAX_LOCAL_EXPERTS; bit *= 2) {
    if (bit >= limit) break;
    const u64 have_it = warp_ballot(value & bit);
    threads &= value & bit ? have_it : ~have_it;
  }
  return threads;
}

// Each warp that sorts has a share of the choices, which keeps them in order.
struct Sort {
  static constexpr u32 COUNTERS = 2 * MAX_LOCAL_EXPERTS;

  const Choices choices;
  // For each such warp and each expert, the place among the expert's rows of the warp's next choice. They start at 0.
  u32* const next;
  // Each expert's first row, and then the end of all.
  u32* const offsets;

  const Exchange& exchange = choices.exchange;
  const u32 experts = exchange.layout.local_experts, warp = threadIdx.x / WARP_THREADS, lane = FullWarp::rank();
  const u32 warps = choices.count() <= WARP_THREADS ? 1 : min(WARPS, COUNTERS / experts);
  const Share own{choices.count(), warp, warps};

  TUTTI_INLINE void count(bool writes_counts) const {
#pragma unroll 1
    for (u32 index = own.start + lane; index < own.end; index += WARP_THREADS)
      if (const u32 expert = choices.at(index).expert; expert < experts) atomicAdd(&next[warp * experts + expert], 1u);
    Threads::sync();
    for_each_index(experts, [&](u32 expert) {
      u32 rows = 0;
      for (u32 at = expert; at < warps * experts; at += experts) {
        const u32 of_warp = next[at];
        next[at] = rows;
        rows += of_warp;
      }
      if (writes_counts) entry<u32>(exchange.counts, expert) = rows;
      const u32 alignment = exchange.layout.alignment;
      offsets[expert] = alignment == 1 ? rows : divide_up(rows, alignment) * alignment;
    });
    Threads::sync();
    if (warp == 0) exclusive_scan(offsets, experts, [&](u32 expert) { return offsets[expert]; });
    Threads::sync();
  }

  // Writes where some of the rows come from.
  TUTTI_INLINE void place(Share rows) const {
    auto note = [&](u32 row, u32 origin, u32 record) {
      entry<u32>(exchange.origins, row) = origin, exchange.layout.place(row) = record;
    };
    for_each_index(rows.end - rows.start, [&](u32 at) { note(rows.start + at, NONE, NONE); });
    Threads::sync();
#pragma unroll 1
    for (u32 first = own.start; first < own.end; first += WARP_THREADS) {
      const auto [expert, origin, record] = first + lane < own.end ? choices.at(first + lane) : Choices::Choice{NONE};
      const bool is_needed = expert < experts && offsets[expert] < rows.end && offsets[expert + 1] > rows.start;
      const u64 needed = warp_ballot(is_needed);
      if (!needed) continue;
      const u64 alike = threads_with_same(expert, experts, needed);
      const u32 counter = warp * experts + expert, lower = __popcll(alike & ((1ull << lane) - 1));
      const u32 row = is_needed ? offsets[expert] + next[counter] + lower : NONE;
      warp_sync();
      if (is_needed && lower == 0) next[counter] += __popcll(alike);
      warp_sync();
      if (rows.start <= row && row < rows.end) note(row, origin, record);
    }
  }
};

// Gives a share of the rows their places. A block counts all choices, so that it waits for no other. Returns the
// number of all rows, or NONE if they are too many.
template <class Caller>
TUTTI_INLINE u32 sort_rows(Caller caller, const Exchange& exchange, u32 turn, u32 block, u32 blocks) {
  __shared__ u32 next[Sort::COUNTERS], offsets[MAX_LOCAL_EXPERTS + 1];
  const Layout& layout = exchange.layout;
#pragma unroll
  for (u32 at = 0; at < Sort::COUNTERS; at += THREADS) next[at + threadIdx.x] = 0;
  const Sort sort{choices_in_inbox(exchange, turn), next, offsets};
  sort.count(block == 0);
  const u32 rows = offsets[layout.local_experts];
  if (rows > layout.max_rows) {
    if (threadIdx.x == 0) report_error(caller, TOO_MANY_ROWS, rows, layout.max_rows);
    return NONE;
  }
  sort.place({rows, block, blocks});
  if (block == 0)
    for_each_index(layout.local_experts + 1, [&](u32 at) { entry<u32>(exchange.offsets, at) = offsets[at]; });
  return rows;
}

// Copies the fields of the same share of the rows from their records. Rows that only pad get zeros.
TUTTI_INLINE void gather_rows(const Exchange& exchange, u32 turn, u32 rows, u32 block, u32 blocks) {
  const Layout& layout = exchange.layout;
  const Share own(rows, block, blocks), unused(layout.max_rows - rows, block, blocks);
  // This block may just have written the places.
  Threads::sync();
#pragma unroll 1
  for (const Field* field = exchange.fields; field < exchange.fields + exchange.used_fields; ++field)
    for_each_tile(own, field->bytes, [&](u32 row, u32 offset, u32 bytes) {
      const u32 record = layout.place(row);
      const Address to = field->of(row) + offset;
      if (record < layout.ranks * layout.max_tokens)
        return copy_tile<FullWarp, TILE_LOADS>(
            Pointer{to}, Pointer{exchange.incoming(record, turn) + field->offset + offset}, bytes);
#pragma unroll 1
      for (u32 byte = FullWarp::rank(); byte < bytes; byte += WARP_THREADS) entry<u8>(to, byte) = 0;
    });
  for_each_index(unused.end - unused.start,
                 [&](u32 at) { entry<u32>(exchange.origins, rows + unused.start + at) = NONE; });
}

// After a failure no expert has a row. The kernels that follow on the stream take these numbers for addresses. A block
// clears all origins, since others may have missed the failure, and then write only their own.
TUTTI_INLINE void clear_routing(const Exchange& exchange, u32 block) {
  for_each_index(exchange.layout.max_rows, [&](u32 row) { entry<u32>(exchange.origins, row) = NONE; });
  if (block != 0) return;
  for_each_index(exchange.layout.local_experts, [&](u32 expert) { entry<u32>(exchange.counts, expert) = 0; });
  for_each_index(exchange.layout.local_experts + 1, [&](u32 expert) { entry<u32>(exchange.offsets, expert) = 0; });
}
