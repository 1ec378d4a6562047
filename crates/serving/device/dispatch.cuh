// The steps of a dispatch: one before the ranks meet, and two after.

// The records of one token, of which a choice has one or none.
struct TokenRecords {
  const Address* records;
  u32 choices;

  template <class Body>
  TUTTI_INLINE void for_each(Body body) const {
#pragma unroll 1
    for (u32 choice = 0; choice < choices; ++choice)
      if (records[choice]) body(records[choice]);
  }
};

// Loads each vector of a token's field once. In a record, a field has room for whole vectors.
TUTTI_INLINE void send_field(const Field& field, u32 token, TokenRecords records) {
  constexpr u32 LOADS = 2, STRIDE = THREADS * sizeof(Vector);
#pragma unroll 1
  for (u32 first = threadIdx.x * sizeof(Vector); first < field.bytes; first += LOADS * STRIDE) {
    Vector vectors[LOADS] = {};
#pragma unroll
    for (u32 load = 0, at = first; load < LOADS; ++load, at += STRIDE) {
      const Address from = field.of(token) + at;
      const u32 bytes = min(field.bytes - at, u32(sizeof(Vector)));
      if (at < field.bytes)
        vectors[load] = (from | bytes) % sizeof(Vector) ? load_part(from, bytes) : tutti::load(from, CachePolicy::Soon);
    }
    records.for_each([&](Address record) {
#pragma unroll
      for (u32 load = 0, at = first; load < LOADS; ++load, at += STRIDE)
        if (at < field.bytes) store(record + field.offset + at, vectors[load], CachePolicy::Soon);
    });
  }
}

TUTTI_INLINE void send_quantized(const Exchange& exchange, u32 token, TokenRecords records) {
  const Row row = Row::of(exchange.fields[0].buffer, token, exchange.layout.width);
  // Whole warps take part.
  for_each_index(divide_up(row.width, WARP_THREADS * VECTOR_ELEMENTS) * WARP_THREADS, [&](u32 index) {
    const Values values = widen(row.load(index));
    const float scale = scale_of_group(values);
    const Vector quantized = quantize(values, scale);
    records.for_each([&](Address record) {
      store_quantized({record, row.width}, index, quantized);
      store_group_scale(record + exchange.fields[1].offset, row.width, index, scale);
    });
  });
}

// Each block writes the records of a share of the tokens.
template <class Caller>
TUTTI_INLINE void send_tokens(Caller caller, const Exchange& exchange, u32 block, u32 blocks) {
  const Layout& layout = exchange.layout;
  const u32 turn = layout.received_turn() + 1, top_k = layout.top_k;
  const Share own(exchange.tokens, block, blocks);
  auto id_of = [&](u32 slot) { return entry<int>(exchange.ids, slot); };
  // A choice sends its token, unless an earlier one has sent it to that rank.
  auto destination_of = [&](u32 slot) {
    const u32 id = id_of(slot), rank = id / layout.local_experts;
    if (rank >= layout.ranks && int(id) != -1) report_error(caller, BAD_ID, int(id), slot / top_k);
    bool sends = rank < layout.ranks;
    for (u32 earlier = slot - slot % top_k; earlier < slot; ++earlier)
      sends &= u32(id_of(earlier)) - rank * layout.local_experts >= layout.local_experts;
    return sends ? int(rank) : NOBODY;
  };
  u32* next = number_records(exchange, turn, block, exchange.tokens * top_k, own.start * top_k, destination_of);

  // There are two lists, so that one barrier serves a token.
  __shared__ Address lists[2][MAX_TOP_K];
#pragma unroll 1
  for (u32 token = own.start; token < own.end; ++token) {
    if (threadIdx.x < top_k) {
      const int rank = destination_of(token * top_k + threadIdx.x);
      lists[token % 2][threadIdx.x] = rank == NOBODY ? 0 : exchange.outgoing(rank, next[rank]++, turn);
    }
    Threads::sync();
    const TokenRecords records = {lists[token % 2], top_k};
    if (exchange.quantizes()) send_quantized(exchange, token, records);
#pragma unroll 1
    for (u32 field = exchange.quantizes() ? 2 : 0; field < FIELDS; ++field)
      send_field(exchange.fields[field], token, records);
    for_each_index(1 + top_k, [&](u32 word) {
      const u32 value = word ? id_of(token * top_k + word - 1) : token;
      records.for_each([&](Address record) { exchange.trailer(record, word) = value; });
    });
  }
}

// The choices in an inbox, in order: by their ranks, then their tokens, and then their places among a token's ids.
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

  TUTTI_INLINE u32 count() const { return before[exchange.layout.ranks] * exchange.layout.top_k; }

  TUTTI_INLINE Choice at(u32 index) const {
    const Layout& layout = exchange.layout;
    const u32 arrival = index / layout.top_k, choice = index % layout.top_k;
    u32 source = 0;
    for (u32 left = layout.ranks; left > 1; left -= left / 2)
      source += before[source + left / 2] <= arrival ? left / 2 : 0;
    const u32 number = layout.is_direct() ? source * layout.max_tokens + arrival - before[source] : arrival;
    const Address record = exchange.incoming(number, turn);
    const u32 token = source * layout.max_tokens + min(exchange.trailer(record, 0), layout.max_tokens - 1);
    return {exchange.trailer(record, 1 + choice) - layout.rank * layout.local_experts, token * layout.top_k + choice,
            number};
  }
};

TUTTI_INLINE Choices choices_in_inbox(const Exchange& exchange) {
  __shared__ u32 before[MOST_RANKS + 1];
  const Layout& layout = exchange.layout;
  const u32 turn = layout.sent_turn();
  for_each_index(layout.ranks, [&](u32 rank) { before[rank + 1] = layout.count_from(rank, layout.max_tokens, turn); });
  Threads::sync();
  if (threadIdx.x == 0) {
    before[0] = 0;
    for (u32 rank = 0; rank < layout.ranks; ++rank) before[rank + 1] += before[rank];
  }
  Threads::sync();
  return {exchange, turn, before};
}

// A block gives the rows of one expert their places. It counts those of all, so that it waits for no other block. Each
// of its warps has a share of the choices, which keeps them in order.
template <class Caller>
TUTTI_INLINE void sort_rows(Caller caller, const Exchange& exchange, u32 expert) {
  __shared__ u32 counts[MAX_LOCAL_EXPERTS], of_warp[WARPS], start, total;
  const Layout& layout = exchange.layout;
  const u32 warp = threadIdx.x / WARP_THREADS, lane = FullWarp::rank();
  for_each_index(layout.local_experts, [&](u32 other) { counts[other] = 0; });
  if (lane == 0) of_warp[warp] = 0;
  if (threadIdx.x == 0) start = total = 0;
  const Choices choices = choices_in_inbox(exchange);
  const Share own(choices.count(), warp, WARPS);
#pragma unroll 4
  for (u32 index = own.start + lane; index < own.end; index += WARP_THREADS) {
    const u32 chosen = choices.at(index).expert;
    if (chosen < layout.local_experts) atomicAdd(&counts[chosen], 1u);
    if (chosen == expert) atomicAdd(&of_warp[warp], 1u);
  }
  Threads::sync();
  auto padded = [&](u32 of) { return divide_up(counts[of], layout.alignment) * layout.alignment; };
  for_each_index(layout.local_experts, [&](u32 other) {
    atomicAdd(&total, padded(other));
    if (other < expert) atomicAdd(&start, padded(other));
  });
  Threads::sync();
  if (total > layout.max_rows) {
    if (threadIdx.x == 0) report_error(caller, TOO_MANY_ROWS, total, layout.max_rows);
    return;
  }

  u32 row = start;
  for (u32 lower = 0; lower < warp; ++lower) row += of_warp[lower];
  constexpr u32 LOADS = 4;
#pragma unroll 1
  for (u32 first = own.start, end = row + of_warp[warp]; first < own.end && row < end; first += LOADS * WARP_THREADS) {
    Choices::Choice loaded[LOADS];
#pragma unroll
    for (u32 at = 0; at < LOADS; ++at) loaded[at] = choices.at(min(first + at * WARP_THREADS + lane, own.end - 1));
#pragma unroll
    for (u32 at = 0; at < LOADS; ++at) {
      const bool is_own = first + at * WARP_THREADS + lane < own.end && loaded[at].expert == expert;
      const u64 all = warp_ballot(is_own);
      const u32 place = row + __popcll(all & ((1ull << lane) - 1));
      if (is_own && place < end) {
        entry<u32>(exchange.origins, place) = loaded[at].origin;
        layout.place(loaded[at].origin / layout.top_k) = loaded[at].record;
      }
      row += __popcll(all);
    }
  }
  auto leave_empty = [&](u32 from, u32 to) {
    for_each_index(to - from, [&](u32 at) { entry<int>(exchange.origins, from + at) = -1; });
  };
  leave_empty(start + counts[expert], start + padded(expert));
  const Share unused(layout.max_rows - total, expert, layout.local_experts);
  leave_empty(total + unused.start, total + unused.end);
  if (threadIdx.x != 0) return;
  entry<u32>(exchange.counts, expert) = counts[expert];
  entry<u32>(exchange.offsets, expert) = start;
  if (expert == 0) entry<u32>(exchange.offsets, layout.local_experts) = total;
}

// Copies each row's fields from its record. Rows that only pad get zeros.
TUTTI_INLINE void gather_rows(const Exchange& exchange, u32 block, u32 blocks) {
  __shared__ Address records[THREADS];
  const Layout& layout = exchange.layout;
  const u32 turn = layout.sent_turn(), tokens = layout.ranks * layout.max_tokens;
  const Share own(exchange.rows(), block, blocks);
#pragma unroll 1
  for (u32 row = own.start; row < own.end; ++row) {
    // Finding a record takes two loads in a row, so each thread finds one of the next rows'.
    const u32 at = (row - own.start) % THREADS;
    if (at == 0) {
      Threads::sync();
      const u32 token = entry<u32>(exchange.origins, min(row + threadIdx.x, own.end - 1)) / layout.top_k;
      records[threadIdx.x] = token < tokens ? exchange.incoming(min(layout.place(token), tokens - 1), turn) : 0;
      Threads::sync();
    }
#pragma unroll 1
    for (const Field& field : exchange.fields) {
      if (!records[at]) for_each_index(field.bytes, [&](u32 byte) { entry<u8>(field.of(row), byte) = 0; });
      else copy_field(field.of(row), records[at] + field.offset, field.bytes);
    }
  }
}

// After a failure no expert has a row. The kernels that follow on the stream take these numbers for addresses.
TUTTI_INLINE void clear_routing(const Exchange& exchange, u32 block, u32 blocks) {
  const Share own(exchange.layout.max_rows, block, blocks);
  for_each_index(own.end - own.start, [&](u32 at) { entry<int>(exchange.origins, own.start + at) = -1; });
  if (block != 0) return;
  for_each_index(exchange.layout.local_experts, [&](u32 expert) { entry<u32>(exchange.counts, expert) = 0; });
  for_each_index(exchange.layout.local_experts + 1, [&](u32 expert) { entry<u32>(exchange.offsets, expert) = 0; });
}
