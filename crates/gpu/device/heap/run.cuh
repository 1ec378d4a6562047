// The three algorithms, each of which runs any plan. A member only ever writes its own destination.
//
// - Push: each member copies a shard into its slot in every peer's scratch, and after a round uses its own slots.
// - Multicast: each copies its shards into its own scratch, and after a round reduces one slot of all through the
//   switch.
// - Direct: a round, reads of the peers' sources, and a round.
//
// The first two repeat for each slot's worth of a shard.
#pragma once
#include "heap/reduce.cuh"
#include "heap/round.cuh"
#include "prims/span.cuh"

namespace tutti {

// One member's part in a collective.
struct TeamPlan {
  Address dest, source;
  // The shard of the source for each member, and the place in the destination of the shard from each.
  Spans send_spans, receive_spans;
  // The only member that gives, or NOBODY if all do.
  int root = NOBODY;

  TUTTI_INLINE Span shard(int from, int to, u64 offset, u64 most) const {
    u64 len = root == NOBODY || from == root ? min(send_spans.of(to).len, receive_spans.of(from).len) : 0;
    return Span{0, len}.part(offset, most);
  }
};

// What a member does with the shards that it takes: lay them side by side, or combine them.
struct Copying {
  static constexpr bool REDUCES = false, CAN_MULTICAST = false;
};

template <DType TYPE, Op OP>
struct Reducing {
  using Reduction = Reduce<TYPE, OP>;
  static constexpr bool REDUCES = true, CAN_MULTICAST = Switch<TYPE, OP>::CAN;
};

// What a scope moves with one load for each of a thread's registers in flight.
template <class Scope>
constexpr u64 ONE_PASS = 64 * Scope::USUAL_SIZE;
constexpr u64 LEAST_MULTICAST = 16;

// All members choose alike. Push has one round fewer than Direct, and one copy more. Between GPUs it also spares
// the wait for remote loads.
template <class Scope, class Work>
TUTTI_INLINE Algorithm choose(const TeamState& team, u64 shard) {
  if (team.only_pushes) return Algorithm::Push;
  if (team.algorithm == Algorithm::Push || team.algorithm == Algorithm::Direct) return team.algorithm;
  if (Work::CAN_MULTICAST && team.multicast && shard >= LEAST_MULTICAST) return Algorithm::Multicast;
  return shard <= (team.heap.reach == MemoryScope::System ? team.slot : min(ONE_PASS<Scope>, u64(team.slot)))
             ? Algorithm::Push
             : Algorithm::Direct;
}

// A lone warp takes nanoseconds over each instruction, so a shard of one vector for each thread skips the general copy.
template <class Scope>
TUTTI_INLINE void copy_shard(Address to, Address from, u64 bytes) {
  if ((to | from | bytes) % sizeof(Vector) || bytes > Scope::size() * sizeof(Vector))
    return copy_bytes<Scope>(to, from, bytes);
  if (u32 at = Scope::rank() * sizeof(Vector); at < u32(bytes)) global<Vector>(to + at) = global<Vector>(from + at);
}

template <class Scope, class Work>
TUTTI_INLINE bool run_plan(Rounds<Scope>& rounds, const TeamPlan& plan, Algorithm algorithm) {
  const TeamState& team = rounds.team;
  const int me = team.me, members = team.members;
  const bool is_direct = algorithm == Algorithm::Direct,
             multicasts = Work::CAN_MULTICAST && algorithm == Algorithm::Multicast;
  // Each starts with the next member, so that they do not all turn to one.
  auto member = [&](int turn) { return me + turn < members ? me + turn : me + turn - members; };
  u64 chosen =
      u64(algorithm) << 56 | (is_direct && plan.send_spans.len ? plan.source - team.heap.own & ~ALGORITHM_BITS : 0);
  u64 chunk = is_direct ? plan.send_spans.len : team.slot, offset = 0;
  do {
    u32 round = rounds.word.round + 1;
    // Where all are given the same, the switch needs it only once.
    int slots = is_direct ? 0 : multicasts && !plan.send_spans.stride ? 1 : members;
#pragma unroll 1
    for (int turn = multicasts ? 0 : 1; turn < slots; ++turn) {
      int to = multicasts ? turn : member(turn);
      Address shard = plan.source + plan.send_spans.of(to).start + offset;
      u64 bytes = plan.shard(me, to, offset, chunk).len;
      if (multicasts) copy_shard<Scope>(team.scratch_of(me) + team.slot_at(round, to), shard, bytes);
      else if (!team.is_remote(to)) copy_shard<Scope>(team.scratch_of(to) + team.slot_at(round, me), shard, bytes);
      else if (!rounds.template push_remotely<Scope>(to, team.slot_at(round, me), shard, bytes)) return false;
    }
    if (multicasts) alias_fence();
    // A reduction finds all its operands by one stride, so their offsets must be equal.
    if (!rounds.meet(chosen, Work::REDUCES ? ~0ull : ALGORITHM_BITS)) return false;

    u64 within = plan.send_spans.of(me).start + offset;
    Address own = plan.source + within, inbox = team.scratch_of(me) + team.slot_at(round, 0);
    if constexpr (Work::REDUCES) {
      u64 bytes = plan.shard(me, me, offset, chunk).len;
      Operands staged = {plan.dest + offset, inbox, own, team.slot, members, me};
      Address first = team.heap.moved(own, team.first_pe);
      Operands in_place = {
          plan.dest + offset, first, own, team.heap.moved(own, team.pe_of(members > 1)) - first, members, me};
      if (!multicasts) Work::Reduction::template run<Scope>(is_direct ? in_place : staged, bytes);
      else if constexpr (Work::CAN_MULTICAST)
        Work::Reduction::template run_in_switch<Scope>(
            plan.dest + offset, team.multicast + team.slot_at(round, plan.send_spans.stride ? me : 0), bytes);
    } else {
#pragma unroll 1
      for (int turn = 0; turn < members; ++turn) {
        int from = member(turn);
        u64 bytes = plan.shard(from, me, offset, chunk).len;
        // In place, peers may be reading its own shard.
        if (!bytes || from == me && own == plan.dest + plan.receive_spans.of(me).start + offset) continue;
        auto source_of = [&] {
          return team.heap.moved(team.heap.own, team.pe_of(from)) + (rounds.route_of(from) & ~ALGORITHM_BITS);
        };
        Address shard = from == me ? own : is_direct ? source_of() + within : inbox + from * u64(team.slot);
        copy_shard<Scope>(plan.dest + plan.receive_spans.of(from).start + offset, shard, bytes);
      }
    }
    offset += chunk;
  } while (offset < plan.send_spans.len);
  return !is_direct || rounds.meet();
}

}  // namespace tutti
