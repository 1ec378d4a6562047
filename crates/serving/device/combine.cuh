// The steps of a combine: one before the ranks meet, and one or two after.

// Each block writes the records of a share of the rows. In a peer's inbox, a result lies at its slot.
template <class Caller>
TUTTI_INLINE void send_results(Caller caller, const Exchange& exchange, u32 turn, u32 block, u32 blocks) {
  const Layout& layout = exchange.layout;
  const u32 rows = exchange.rows();
  const Share own(rows, block, blocks);
  auto origin_of = [&](u32 row) { return entry<u32>(exchange.origins, row); };
  auto destination_of = [&](u32 row) {
    const u32 origin = origin_of(row), rank = origin / layout.slots();
    if (rank >= layout.ranks && int(origin) != -1) report_error(caller, BAD_ORIGIN, row, int(origin));
    return rank < layout.ranks ? int(rank) : NOBODY;
  };
  if (!layout.is_direct()) {
    // A record names its slot, so a rank's may lie in any order.
    u32* next = number_records(exchange, turn, block, rows, own.start, destination_of);
    for_each_index(own.end - own.start, [&](u32 at) {
      const int rank = destination_of(own.start + at);
      if (rank != NOBODY) layout.place(own.start + at) = atomicAdd(&next[rank], 1u);
    });
    Threads::sync();
  }
  for_each_tile(own, layout.row_bytes, [&](u32 row, u32 offset, u32 bytes) {
    const int rank = destination_of(row);
    if (rank == NOBODY) return;
    const u32 slot = origin_of(row) % layout.slots(), word = FullWarp::rank();
    const Address record = exchange.outgoing(rank, layout.is_direct() ? slot : layout.place(row), turn);
    if (offset == 0 && word < 2) exchange.trailer(record, word) = word ? turn : slot;
    copy_tile<FullWarp, TILE_LOADS>(Cursor{record + offset, CachePolicy::Soon},
                                    Cursor{exchange.fields[0].of(row) + offset, CachePolicy::Never}, bytes);
  });
}

// Finds each slot's record, where they have come end to end.
TUTTI_INLINE void place_results(const Exchange& exchange, u32 turn, u32 block, u32 blocks) {
  __shared__ u32 records;
  const Layout& layout = exchange.layout;
  if (threadIdx.x == 0) records = 0;
  Threads::sync();
  for_each_index(layout.ranks, [&](u32 rank) { atomicAdd(&records, layout.count_from(rank, layout.slots(), turn)); });
  Threads::sync();
  const Share own(min(records, layout.slots()), block, blocks);
  for_each_index(own.end - own.start, [&](u32 at) {
    const u32 slot = exchange.trailer(exchange.incoming(own.start + at, turn), 0);
    if (slot < layout.slots()) layout.place(slot) = own.start + at;
  });
}

// Sums a vector for each thread, of one token's results.
template <class Caller>
TUTTI_INLINE void sum_piece(Caller caller, const Exchange& exchange, u32 turn, u32 token, u32 index) {
  __shared__ Address records[MAX_TOP_K];
  __shared__ float weights[MAX_TOP_K];
  const Layout& layout = exchange.layout;
  if (threadIdx.x < MAX_TOP_K) records[threadIdx.x] = 0;
  if (threadIdx.x < layout.top_k) {
    const u32 slot = token * layout.top_k + threadIdx.x;
    const Address record =
        exchange.incoming(layout.is_direct() ? slot : min(layout.place(slot), layout.slots() - 1), turn);
    const int id = entry<int>(exchange.ids, slot);
    const bool has_come = (exchange.trailer(record, 0) == slot) & (exchange.trailer(record, 1) == turn);
    weights[threadIdx.x] = exchange.weights ? entry<float>(exchange.weights, slot) : 1.0f;
    if (id != -1 && has_come) records[threadIdx.x] = record;
    if (id != -1 && !has_come) report_error(caller, NO_RESULT, id, token);
  }
  Threads::sync();
  if (index * sizeof(Vector) >= layout.row_bytes) return;

  constexpr u32 LOADS = 4;
  static_assert(MAX_TOP_K % LOADS == 0);
  Values sums = {};
#pragma unroll 1
  for (u32 first = 0; first < layout.top_k; first += LOADS) {
    Vector results[LOADS] = {};
#pragma unroll
    for (u32 at = 0; at < LOADS; ++at)
      if (records[first + at]) results[at] = load(records[first + at] + index * sizeof(Vector), CachePolicy::Never);
#pragma unroll
    for (u32 at = 0; at < LOADS; ++at)
      if (records[first + at])
        sums = zip(sums, widen(results[at]),
                   [&](float sum, float value) { return sum_of(sum, product_of(weights[first + at], value)); });
  }
  Row::of(exchange.fields[0].buffer, token, layout.width).store(index, narrow(sums));
}

template <class Caller>
TUTTI_INLINE void sum_results(Caller caller, const Exchange& exchange, u32 turn, u32 block, u32 blocks) {
  const u32 pieces = divide_up(exchange.layout.row_bytes, THREADS * sizeof(Vector));
#pragma unroll 1
  for (u32 piece = block; piece < exchange.tokens * pieces; piece += blocks) {
    if (piece != block) Threads::sync();
    sum_piece(caller, exchange, turn, piece / pieces, piece % pieces * THREADS + threadIdx.x);
  }
}
