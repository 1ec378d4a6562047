// One PE's handle on a team, with the collectives.
//
// One scope on each member makes a team's calls, one at a time and in the same order. Buffers lie in the heap, and a
// count is the elements of one shard. A call returns false if the communicator has failed.
#pragma once
#include "heap/run.cuh"

namespace tutti {

// The host's `Team::handle` makes it.
struct Team : TeamState {
  TUTTI_INLINE int rank() const { return me; }
  TUTTI_INLINE int size() const { return members; }
  // The PE of a member and the member of a PE, or -1. A team that is not evenly spaced gives only -1.
  TUTTI_INLINE int pe(int rank) const { return u32(rank) < members && pe_stride ? pe_of(rank) : -1; }
  TUTTI_INLINE int rank_of(int pe) const {
    int rank = pe_stride ? (pe - first_pe) / pe_stride : -1;
    return pe >= 0 && this->pe(rank) == pe ? rank : -1;
  }

  // The same team with another choice of algorithm, which all members must make.
  TUTTI_INLINE Team with(Algorithm wish) const {
    Team team = *this;
    team.algorithm = wish;
    return team;
  }

  // Returns when all members have called. What a scope stored or put before it, all see after it.
  template <class Scope = Thread>
  TUTTI_INLINE bool barrier() const {
    Rounds<Scope> rounds{*this, sign(BARRIER, 0, DType::U8)};
    return exists() && rounds.open() && rounds.meet() && rounds.close();
  }

  // The root's destination is written too.
  template <class Scope = Thread, class T>
  TUTTI_INLINE bool broadcast(T* dest, const T* source, u64 count, int root) const {
    Spans one = shards(bytes_of(count, sizeof(T)), false);
    if (exists() && u32(root) >= members) return heap.refuse(FaultKind::BadRoot, root, members);
    // Only the root has a source.
    return run<Scope, Copying>(sign(BROADCAST, one.len, DType::U8, NO_OPERATOR, root),
                               {Address(dest), Address(root == me ? source : dest), one, one, root}, 1);
  }

  // In place, the source is this member's shard of the destination.
  template <class Scope = Thread, class T>
  TUTTI_INLINE bool all_gather(T* dest, const T* source, u64 count) const {
    u64 bytes = bytes_of(count, sizeof(T));
    return run<Scope, Copying>(sign(ALL_GATHER, bytes, DType::U8),
                               {Address(dest), Address(source), shards(bytes, false), shards(bytes, true)}, 1);
  }

  template <class Scope = Thread, class T>
  TUTTI_INLINE bool all_to_all(T* dest, const T* source, u64 count) const {
    Spans each = shards(bytes_of(count, sizeof(T)), true);
    return run<Scope, Copying>(sign(ALL_TO_ALL, each.len, DType::U8), {Address(dest), Address(source), each, each}, 1);
  }

  // In place, the destination is this member's shard of the source. Sources have the same offset on all members.
  template <Op OP, class Scope = Thread, class T>
  TUTTI_INLINE bool reduce_scatter(T* dest, const T* source, u64 count) const {
    return reduce<Scope, DTYPE_OF<T>, OP>(REDUCE_SCATTER, Address(dest), Address(source), count);
  }

  // In place, the two are equal. Sources have the same offset on all members.
  template <Op OP, class Scope = Thread, class T>
  TUTTI_INLINE bool all_reduce(T* dest, const T* source, u64 count) const {
    return reduce<Scope, DTYPE_OF<T>, OP>(ALL_REDUCE, Address(dest), Address(source), count);
  }

  // The rest is Tutti's own.

  // As in the planning crate's signatures.
  enum Collective : u8 {
    ALL_REDUCE = 0,
    ALL_GATHER = 1,
    BROADCAST = 2,
    REDUCE_SCATTER = 4,
    ALL_TO_ALL = 7,
    BARRIER = 14
  };
  static constexpr u8 NO_OPERATOR = 0xff;

  // It has the call number 1, so that it is never 0.
  TUTTI_INLINE static Signature sign(Collective collective, u64 count, DType type, u8 op = NO_OPERATOR, u8 root = 0) {
    return {count, collective | u64(type) << 8 | u64(root) << 16 | u64(op) << 24 | 1ull << 40};
  }

  TUTTI_INLINE Spans shards(u64 bytes, bool for_each) const {
    return {for_each ? bytes : 0, bytes, for_each ? bytes * members : bytes};
  }
  TUTTI_INLINE bool exists() const {
    return scratch || heap.refuse(members ? FaultKind::UnevenTeam : FaultKind::BadTeam);
  }

  TUTTI_INLINE bool admits(const TeamPlan& plan, u64 element) const {
    if (!exists() || !heap.admits(plan.source, plan.send_spans.total, heap.me) ||
        !heap.admits(plan.dest, plan.receive_spans.total, heap.me))
      return false;
    if (!heap.is_aligned(plan.source, element) || !heap.is_aligned(plan.dest, element)) return false;
    bool are_apart =
        plan.source + plan.send_spans.total <= plan.dest || plan.dest + plan.receive_spans.total <= plan.source;
    bool is_in_place = !(plan.send_spans.stride && plan.receive_spans.stride) &&
                       plan.source + plan.send_spans.of(me).start == plan.dest + plan.receive_spans.of(me).start;
    return are_apart || is_in_place || heap.refuse(FaultKind::BuffersOverlap);
  }

  template <class Scope, class Work>
  TUTTI_INLINE bool run(Signature signature, const TeamPlan& plan, u64 element) const {
    Rounds<Scope> rounds{*this, signature};
    return admits(plan, element) && rounds.open() &&
           run_plan<Scope, Work>(rounds, plan, choose<Scope, Work>(*this, plan.send_spans.len)) && rounds.close();
  }

  template <class Scope, DType TYPE, Op OP>
  TUTTI_INLINE bool reduce(Collective collective, Address dest, Address source, u64 count) const {
    using Work = Reducing<TYPE, OP>;
    constexpr u64 SIZE = Work::Reduction::SIZE;
    u64 bytes = bytes_of(count, SIZE);
    Signature signature = sign(collective, count, TYPE, u8(OP));
    TeamPlan plan = {dest, source, shards(bytes, collective == REDUCE_SCATTER), shards(bytes, false)};
    if (collective == REDUCE_SCATTER) return run<Scope, Work>(signature, plan, SIZE);

    // An all-reduce in which each member reads everything is for small calls, and cannot read sources in place.
    Rounds<Scope> rounds{*this, signature};
    if (!admits(plan, SIZE) || !rounds.open()) return false;
    bool has_one_shot =
        choose<Scope, Work>(*this, bytes) != Algorithm::Direct && (members <= 2 || bytes <= ONE_PASS<Scope>);
    u64 slice = ((bytes + members - 1) / members + sizeof(Vector) - 1) / sizeof(Vector) * sizeof(Vector);
    Spans slices = {slice, slice, bytes}, one = shards(slice, false);
    Address own = dest + slices.of(me).start;
    if (!has_one_shot) plan = {own, source, slices, one};
    if (!run_plan<Scope, Work>(rounds, plan, choose<Scope, Work>(*this, plan.send_spans.len))) return false;
    if (has_one_shot) return rounds.close();
    // Other threads may have written the part that this one gives.
    Scope::sync();
    return run_plan<Scope, Copying>(rounds, {dest, own, one, slices}, choose<Scope, Copying>(*this, slice)) &&
           rounds.close();
  }
};

}  // namespace tutti
