// Mirrors of the types in src/experts/exchange.rs, which explains records and turns, and documents the fields.
//
// After a failure an inbox may hold anything, so each number from there is bounded before it is used.

// No expert, row, origin or record.
constexpr u32 NONE = ~0u;

template <class T>
TUTTI_INLINE T& entry(Address list, u64 index) {
  return global<T>(list + index * sizeof(T));
}

template <class Caller>
TUTTI_INLINE bool has_failed(Caller caller) {
  return caller.comm.head(caller.me).condition != Condition::Working;
}

struct Layout {
  Address scratch;
  u64 rank_stride, send_counts_at, places_at, outbox_at, counts_at, flags_at, inbox_at, half_stride;
  u32 rank, ranks, local_experts, top_k, choice_bits, max_tokens, max_rows, alignment, width, row_bytes;

  TUTTI_INLINE bool is_direct() const { return half_stride != 0; }
  TUTTI_INLINE u32 slots() const { return max_tokens * top_k; }
  TUTTI_INLINE u32& place(u32 index) const { return entry<u32>(scratch + places_at, index); }
  TUTTI_INLINE Address in_half(u32 of_rank, u64 offset, u32 turn) const {
    return scratch + (u64(of_rank) - rank) * rank_stride + offset + turn % 2 * half_stride;
  }
  TUTTI_INLINE u32 count_from(u32 source, u32 most, u32 turn) const {
    return min(entry<u64>(in_half(rank, counts_at, turn), source), u64(most));
  }

  // Turns are counted on the GPU, so that graphs can replay. A launch that sends finds its turn from the first of these
  // words, and any other from the second. It sets the word that it has read only after a meeting.
  TUTTI_INLINE u32& received_turn() const { return entry<u32>(scratch, 0); }
  TUTTI_INLINE u32& sent_turn() const { return entry<u32>(scratch, 1); }
};

struct Field {
  Address buffer;
  u32 bytes, offset;

  TUTTI_INLINE Address of(u64 index) const { return buffer + index * bytes; }
};

struct Exchange {
  Layout layout;
  Field fields[FIELDS];
  Address ids, weights, counts, offsets, origins;
  u64 tokens;
  u32 used_fields, trailer_at, record_bytes, last_outgoing;

  TUTTI_INLINE bool quantizes() const { return fields[1].bytes != 0; }
  TUTTI_INLINE u32& trailer(Address record, u32 word) const { return entry<u32>(record + trailer_at, word); }
  TUTTI_INLINE u32 rows() const { return min(entry<u32>(offsets, layout.local_experts), layout.max_rows); }

  TUTTI_INLINE Address outgoing(u32 to, u32 number, u32 turn) const {
    const Address start =
        layout.is_direct() ? layout.in_half(to, layout.inbox_at, turn) : layout.scratch + layout.outbox_at;
    return start + u64(min(number, last_outgoing)) * record_bytes;
  }
  TUTTI_INLINE u64& outgoing_count(u32 to, u32 turn) const {
    return layout.is_direct() ? entry<u64>(layout.in_half(to, layout.counts_at, turn), layout.rank)
                              : entry<u64>(layout.scratch + layout.send_counts_at, to);
  }
  TUTTI_INLINE Address incoming(u32 number, u32 turn) const {
    return layout.in_half(layout.rank, layout.inbox_at, turn) + u64(number) * record_bytes;
  }
};

// The part of so many things that one of several takes. The parts lie in order.
struct Share {
  u32 start, end;

  TUTTI_INLINE Share(u32 count, u32 taker, u32 takers)
      : start(min(count, divide_up(count, takers) * taker)), end(min(count, start + divide_up(count, takers))) {}
};

// Calls `body(index)` for each index below `count`, on some thread of the block.
template <class Body>
TUTTI_INLINE void for_each_index(u32 count, Body body) {
#pragma unroll 1
  for (u32 index = threadIdx.x; index < count; index += THREADS) body(index);
}

// A warp copies a tile of a row at a time, so a block has several rows in flight.
constexpr u32 TILE_LOADS = 6, TILE = tile_bytes<FullWarp, TILE_LOADS>();

// Calls `body(row, offset, bytes)` for each tile of some rows, on all threads of some warp.
template <class Body>
TUTTI_INLINE void for_each_tile(Share rows, u32 row_bytes, Body body) {
  const u32 tiles = divide_up(row_bytes, TILE);
  if (!tiles) return;
#pragma unroll 1
  for (u32 row = rows.start, tile = threadIdx.x / WARP_THREADS;; tile += WARPS) {
    row += tile / tiles, tile %= tiles;
    if (row >= rows.end) return;
    body(row, tile * TILE, min(row_bytes - tile * TILE, TILE));
  }
}

// Tells each rank how many records it gets, and returns for each the number of this block's first. The block has the
// items from `first_own` on, and `destination_of(item)` is a rank or NOBODY. Every block counts all items, so that none
// waits for another.
template <class DestinationOf>
TUTTI_INLINE u32* number_records(const Exchange& exchange, u32 turn, u32 block, u32 items, u32 first_own,
                                 DestinationOf destination_of) {
  __shared__ u32 next[MOST_RANKS], counts[MOST_RANKS];
  const Layout& layout = exchange.layout;
  for_each_index(layout.ranks, [&](u32 rank) { next[rank] = counts[rank] = 0; });
  Threads::sync();
  for_each_index(items, [&](u32 item) {
    const int rank = destination_of(item);
    if (rank != NOBODY) atomicAdd(&counts[rank], 1u);
    if (rank != NOBODY && item < first_own) atomicAdd(&next[rank], 1u);
  });
  Threads::sync();
  for_each_index(layout.ranks, [&](u32 rank) {
    if (block == 0) exchange.outgoing_count(rank, turn) = counts[rank];
    if (layout.is_direct()) next[rank] += layout.rank * layout.max_tokens;
    else
      for (u32 lower = 0; lower < rank; ++lower) next[rank] += counts[lower];
  });
  Threads::sync();
  return next;
}
