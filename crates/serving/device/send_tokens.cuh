// The step of a dispatch that comes before the ranks meet.

// The records of one token: one for each rank that it goes to.
struct TokenRecords {
  const Address* records;
  u32 count;

  template <class Body>
  TUTTI_INLINE void for_each(Body body) const {
#pragma unroll 1
    for (u32 at = 0; at < count; ++at) body(records[at]);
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
TUTTI_INLINE void send_tokens(Caller caller, const Exchange& exchange, u32 turn, u32 block, u32 blocks) {
  const Layout& layout = exchange.layout;
  const u32 top_k = layout.top_k;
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
  __shared__ u32 lengths[2];
  static_assert(MAX_TOP_K <= WARP_THREADS);
#pragma unroll 1
  for (u32 token = own.start; token < own.end; ++token) {
    if (threadIdx.x < WARP_THREADS) {
      const int rank = threadIdx.x < top_k ? destination_of(token * top_k + threadIdx.x) : NOBODY;
      const u64 senders = warp_ballot(rank != NOBODY);
      const u32 place = __popcll(senders & ((1ull << threadIdx.x) - 1));
      if (rank != NOBODY) lists[token % 2][place] = exchange.outgoing(rank, next[rank]++, turn);
      if (threadIdx.x == 0) lengths[token % 2] = __popcll(senders);
    }
    Threads::sync();
    const TokenRecords records = {lists[token % 2], lengths[token % 2]};
    if (exchange.quantizes()) send_quantized(exchange, token, records);
#pragma unroll 1
    for (u32 field = exchange.quantizes() ? 2 : 0; field < exchange.used_fields; ++field)
      send_field(exchange.fields[field], token, records);
    for_each_index(1 + top_k, [&](u32 word) {
      const u32 value = word ? id_of(token * top_k + word - 1) : token;
      records.for_each([&](Address record) { exchange.trailer(record, word) = value; });
    });
  }
}
