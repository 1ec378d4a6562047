// A launch of transfers. Its work items are dealt out to the blocks, a thread for each. A block turns between polling
// for all its work items and making the copies of those that are ready, so all progress together however few the
// blocks.
#pragma once
#include "comm/small.cuh"

namespace tutti {

// Deals the tiles of those copy requests that `has` to the warps in turn.
template <u32 TILE, class Has, class Body>
TUTTI_INLINE void for_each_tile(const CopyRequest* copy_requests, int count, Has has, Body body) {
  u32 tile = threadIdx.x / WARP_THREADS;
#pragma unroll 1
  for (const CopyRequest* copy_request = copy_requests; copy_request < copy_requests + count; ++copy_request) {
    u32 tiles = has(copy_request->kind) ? (copy_request->copy.bytes + TILE - 1) / TILE : 0;
#pragma unroll 1
    for (; tile < tiles; tile += WARPS) body(*copy_request, u64(tile) * TILE);
    tile -= tiles;
  }
}

// A small copy within the GPU has a warp for each of its tiles.
constexpr int SMALL_TILES = WARPS < 8 ? WARPS : 8;

struct Transfers {
  const P2pLaunch& launch;
  const Comm* comms;
  const Transfer* transfers;

  TUTTI_INLINE Connection connection(Item& item) const {
    return {item, transfers[item.transfer], comms[transfers[item.transfer].comm]};
  }

  // Moves on to the next transfer in which the work item's channel has a part, from the present one on.
  TUTTI_INLINE void seek(Item& item) const {
#pragma unroll 1
    while (item.state == Item::Live && !begin(connection(item)) && item.state == Item::Live) {
      if (item.transfer + 1 == item.end) item.state = Item::Over;
      else ++item.transfer;
    }
  }

  // Finds a thread's work item. Returns false if it has none.
  TUTTI_INLINE bool assign(Item& item) const {
    u32 number = threadIdx.x * (gridDim.x - launch.exchanges_headers) + blockIdx.x - launch.exchanges_headers;
    if (threadIdx.x >= ITEMS_PER_BLOCK || number >= launch.items) return false;
    u32 low = 0;
    if (MOST_TRANSFERS <= 16) {
#pragma unroll
      for (int at = 1; at < 16; ++at) low += launch.first_items[at] <= number;
    } else {
      for (u32 high = launch.transfers; high - low > 1;) {
        u32 middle = (low + high) / 2;
        if (transfers[middle].first_item <= number) low = middle;
        else high = middle;
      }
    }
    const Transfer& first = transfers[low];
    item.transfer = low, item.end = low + first.queued, item.channel = number - first.first_item;
    item.signals = 0, item.wait_state = {0, NOBODY}, item.state = Item::Live, item.is_dirty = false,
    item.is_unsure = true;
    Connection own = connection(item);
    item.own_end = own.end_of(first.me, first.peer, own.sends());
    item.other_end = own.end_of(first.peer, first.me, !own.sends());
    return true;
  }

  TUTTI_INLINE void prepare(Item& item) const {
    if (transfers[item.transfer].role == Role::Local) begin_local(connection(item));
    else seek(item);
  }

  // Takes the work item's channel, or takes it up again.
  TUTTI_INLINE void enter(Item& item, bool is_prepared) const {
    Connection own = connection(item);
    P2pWord found = {};
    if (own.transfer.role != Role::Local) {
      Condition condition = own.comm.head(own.transfer.me).condition;
      item.is_stale = !own.sends() && own.comm.head(own.transfer.me).has_stale_mapping;
      found = bit_cast<P2pWord>(fetch_or(*own.word(), !launch.split.continues()));
      item.round = found.round, item.position = own.word()[1] >> 32;
      if (condition != Condition::Working || found.busy != launch.split.continues()) {
        refuse(own.caller(), launch.split.continues(), condition);
        item.state = Item::Over;
        return;
      }
    } else if (launch.split.continues()) {
      item.state = Item::Over;
      return;
    }
    if (launch.split.continues()) item.transfer = found.transfer;
    if (!is_prepared) prepare(item);
    if (launch.split.continues()) item.protocol = P2pProtocol(found.protocol), item.signals = u32(own.word()[1]);
    if (item.state == Item::Over) leave(item);
  }

  // Leaves the work item's channel idle or paused.
  TUTTI_INLINE void leave(Item& item) const {
    Connection own = connection(item);
    if (own.transfer.role == Role::Local) return;
    bool paused = item.state == Item::Paused;
    own.word()[1] = u64(item.position) << 32 | item.signals;
    own.word()[0] = bit_cast<u64>(P2pWord{paused, u32(item.protocol), item.transfer, item.round});
    end_wait(own);
  }

  // Follows a step's copy: signals, or goes on to the next transfer.
  TUTTI_INLINE void conclude(Item& item) const {
    Connection own = connection(item);
    if (item.protocol == P2pProtocol::Eager) {
      if (!own.sends()) give_credit(own, Ring::packets_for(item.len)), ring_doorbell(own);
      if (!item.is_last) return void(item.signals = 1);
    }
    if (!item.is_last) return signal(own);
    if (item.transfer + 1 == item.end) {
      item.state = Item::Over;
    } else {
      ++item.transfer, item.signals = 0;
      seek(item);
    }
  }

  // Takes a step if the work item can. Returns its copy.
  TUTTI_INLINE CopyRequest advance(Item& item) const {
    item.must_conclude = false;
    Connection own = connection(item);
    if (own.transfer.role == Role::Local) {
      // A tile for each warp at a time, so that the block's connections are not kept waiting, unless those go direct.
      u64 len = own.transfer.key ? item.len : min(item.len, u64(WARPS * COPY_TILE));
      CopyRequest copy_request = {{{item.data, own.transfer.policy}, {item.local_to, own.transfer.policy}, len}};
      item.data += len, item.local_to += len, item.len -= len;
      if (!item.len) item.state = Item::Over;
      return copy_request;
    }
    const bool pauses = launch.split.pauses();
    CopyRequest copy_request;
    if (item.protocol == P2pProtocol::Eager) {
      bool has_stepped;
      copy_request = step_eagerly(own, pauses, has_stepped);
      if (!has_stepped) return {};
    } else {
      Address peer_output = 0;
      if (item.signals
              ? !hear(own, pauses, peer_output)
              : own.sends() && leaves_signature(own) && !send_signature(own, ring_of(own), Ring::HEADER, pauses))
        return {};
      copy_request = step(own, peer_output);
    }
    // Packets need no fence, so their header goes ahead of them.
    item.must_conclude = copy_request.copy.bytes && copy_request.kind != CopyRequest::Pack;
    if (!item.must_conclude) conclude(item);
    else item.is_dirty |= copy_request.kind != CopyRequest::Unpack;
    return copy_request;
  }

  TUTTI_INLINE void unpack(const CopyRequest& copy_request, u32 offset) const {
    const Copy& copy = copy_request.copy;
    u32 at = offset + FullWarp::rank() * 8, bytes = copy.bytes;
    if (at >= bytes) return;
    // The sender's header has come, and it waits for nothing before it sends these.
    const Transfer& transfer = transfers[copy_request.transfer];
    Packet packet;
    Caller caller = {comms[transfer.comm], transfer.number, transfer.me};
    if (wait_until(caller, [&] {
          return (packet = peek(packet_at(copy_request, copy.from.at, at))).is_of(copy_request.round) ? NOBODY
                                                                                                      : transfer.peer;
        }))
      store_payload(copy.to.at + at, packet.data(), bytes - at);
    else give_up(caller);
  }

  // Unpacking waits for a peer's packing, so it comes last.
  TUTTI_INLINE void run_copy_requests(const CopyRequest* copy_requests, int count, bool has_packets) const {
    for_each_tile<SMALL_ROW>(
        copy_requests, has_packets ? count : 0, [](auto kind) { return kind == CopyRequest::Pack; },
        [](const CopyRequest& copy_request, u32 offset) {
          u32 at = offset + FullWarp::rank() * 8, bytes = copy_request.copy.bytes;
          if (at < bytes)
            send(packet_at(copy_request, copy_request.copy.to.at, at),
                 Packet::of(load_payload(copy_request.copy.from.at + at, bytes - at), copy_request.round));
        });
    for_each_tile<COPY_TILE>(
        copy_requests, count, [](auto kind) { return kind < CopyRequest::Pack; },
        [](const CopyRequest& copy_request, u64 offset) {
          copy_request.copy.make_tile(offset);
          if (copy_request.kind != CopyRequest::FromSlot) return;
          // As `discard_read_slots`.
          warp_sync();
          u64 line = offset + FullWarp::rank() * CACHE_LINE;
          if (line < copy_request.copy.bytes) discard_line(copy_request.copy.from.at + line);
        });
    for_each_tile<SMALL_ROW>(
        copy_requests, has_packets ? count : 0, [](auto kind) { return kind == CopyRequest::Unpack; },
        [&](const CopyRequest& copy_request, u32 offset) { unpack(copy_request, offset); });
  }

  // Where processes are time-sliced, the stream then waits for its doorbell, so the last block out rings it unless
  // some work item has paused. Such a launch has only one rank.
  TUTTI_INLINE void sign_off(bool has_paused) const {
    const Comm& comm = comms[0];
    int me = transfers[0].me;
    u32 own = 1 | has_paused << 16, all = atomicAdd(const_cast<u32*>(&comm.head(me).leavers), own) + own;
    if ((all & 0xffff) != gridDim.x) return;
    comm.head(me).leavers = 0;
    if (all >> 16) return void(comm.status(me).paused.ended = u32(nanoseconds() >> 8));
    end_wait(comm.status(me).paused);
    comm.status(me).doorbell = 1;
  }

  // The collective's own round, which has no data. The first block does only this.
  TUTTI_INLINE void send_headers() const {
    Channel channel{comms[0], launch.header_exchange};
    wait_for_stream();
    if (!tutti::enter(channel)) return;
    exchange_headers(channel, false, false);
    receive_headers(channel, false);
    warp_sync();
    if (threadIdx.x == CONTROL_WARP) admit_next_kernel();
    if (agree(channel)) tutti::leave(channel, false);
  }

  // Gives each of a few small work items a warp. All warps share the copies within the GPU, which wait for nothing.
  template <class Admit>
  TUTTI_INLINE void run_small(Item* items, const u32& count, Admit admit) const {
    u32 warp = threadIdx.x / WARP_THREADS;
    auto is_local = [&](u32 index) { return transfers[items[index].transfer].role == Role::Local; };
    if (warp < count && !is_local(warp)) {
      if (items[warp].protocol == P2pProtocol::Eager) run_small_message(connection(items[warp]), admit);
      else run_small_transfer(connection(items[warp]), admit);
    }
#pragma unroll 1
    for (u32 index = 0; index < count; ++index) {
      if (!is_local(index)) continue;
      Copy copy = {
          {items[index].data, CachePolicy::Soon}, {items[index].local_to, CachePolicy::Soon}, items[index].len};
      wait_for_stream();
      if (threadIdx.x == THREADS - 1) admit();
      // The last warps are the likeliest to be idle.
      copy.make_tile((WARPS - 1 - warp) * COPY_TILE);
    }
  }

  TUTTI_INLINE void run() const {
    __shared__ Item items[ITEMS_PER_BLOCK];
    __shared__ CopyRequest copy_requests[ITEMS_PER_BLOCK];
    __shared__ u32 listed, unsure, item_count;
    __shared__ bool has_packets;
    Item& item = items[threadIdx.x % ITEMS_PER_BLOCK];
    if (launch.exchanges_headers && blockIdx.x == 0) return send_headers();
    bool has_item = assign(item);
    const Transfer& first = transfers[has_item ? item.transfer : 0];
    // What reads no memory and cannot fail is done while the stream's earlier work ends.
    bool is_local = first.role == Role::Local;
    bool is_prepared = has_item && !launch.split.continues() && !first.counts && (!is_local || is_sound_copy(first));
    if (is_prepared) prepare(item);
    bool all_are_small = is_prepared && !comms[first.comm].uses_doorbells() && (is_local || is_small(item, first));
    u32 all_items = __syncthreads_count(has_item);
    if (threadIdx.x == 0) listed = 0, has_packets = false, unsure = item_count = all_items;
    // Once every peer's block that this one needs is resident, the next kernel cannot take its place.
    auto admit = [&] {
      if (atomicSub(&unsure, 1) == 1) admit_next_kernel();
    };
    bool takes_fast_path =
        __syncthreads_and(!has_item || all_are_small && (!is_local || item.len <= SMALL_TILES * COPY_TILE)) && all_items <= WARPS;
    if (takes_fast_path && !launch.split.pauses() && !launch.split.continues())
      return run_small(items, item_count, admit);
    wait_for_stream();
    if (launch.split.continues() && !launch.split.pauses() && blockIdx.x == 0 && threadIdx.x == 0)
      end_wait(comms[0].status(transfers[0].me).paused);
    if (has_item) enter(item, is_prepared);

    auto note_progress = [&](bool has_heard) {
      bool is_sure = item.state != Item::Live || transfers[item.transfer].role == Role::Local ||
                     has_heard && item.transfer + 1 == item.end;
      if (!is_sure || !item.is_unsure) return;
      item.is_unsure = false;
      admit();
    };
    auto is_open = [&] { return threadIdx.x < item_count && item.is_open; };
    if (has_item) item.is_open = item.state == Item::Live, note_progress(false);
#pragma unroll 1
    for (;;) {
      bool has_copy_request = false;
      if (is_open()) {
        CopyRequest copy_request = advance(item);
        has_copy_request = copy_request.copy.bytes;
        if (has_copy_request) copy_requests[atomicAdd(&listed, 1)] = copy_request;
        if (has_copy_request && copy_request.kind >= CopyRequest::Pack) has_packets = true;
        note_progress(item.signals > !item.must_conclude && item.protocol != P2pProtocol::Eager);
      }
      int count = __syncthreads_count(has_copy_request);
      if (count) {
        run_copy_requests(copy_requests, count, has_packets);
        finish_stores();
        __syncthreads();
        if (threadIdx.x == 0) listed = 0, has_packets = false;
        if (is_open() && item.must_conclude) conclude(item);
      }
      if (is_open() && item.state != Item::Live) leave(item), item.is_open = false;
      if (!__syncthreads_or(is_open())) break;
    }
    if (has_item && item.state == Item::Lending) take_back(connection(item));
    if (!launch.split.pauses()) return;
    bool has_paused = __syncthreads_or(has_item && item.state == Item::Paused);
    if (threadIdx.x == 0) sign_off(has_paused);
  }
};

}  // namespace tutti
