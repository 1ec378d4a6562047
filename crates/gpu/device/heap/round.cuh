// A team's scratch, and the rounds of its collectives.
//
// In a round each member sends every other a header and waits for theirs. Headers and slots have two halves, which
// rounds use in turn: a member that is in round r + 1 has left the half of round r - 1, and nobody gets to r + 2 before
// all do.
#pragma once
#include "heap/heap.cuh"
#include "prims/packet.cuh"

namespace tutti {

// How a collective's data travels. One that is not able falls back to `Automatic`.
enum class Algorithm : u8 { Automatic, Push, Direct, Multicast };

// It mirrors `TeamHandle` in abi/heap.rs, which documents the fields.
struct TeamState {
  Heap heap;
  Address scratch, multicast;
  u64 scratch_stride, name;
  u32 slot;
  short first_pe, pe_stride;
  u8 me, members;
  Algorithm algorithm;
  bool only_pushes;

  static constexpr u32 HEADERS_AT = 128, HEADER_BYTES = 64, SLOTS_AT = 32 << 10;

  TUTTI_INLINE int pe_of(int rank) const { return first_pe + rank * pe_stride; }
  TUTTI_INLINE bool is_remote(int rank) const { return name && heap.is_remote(pe_of(rank)); }
  // That of a member on this host.
  TUTTI_INLINE Address scratch_of(int rank) const {
    int place = rank;
#pragma unroll 1
    for (int lower = 0; name && lower < rank; ++lower) place -= is_remote(lower);
    return scratch + place * scratch_stride;
  }
  TUTTI_INLINE u64 slot_at(u32 round, int index) const { return SLOTS_AT + (round % 2 * members + index) * u64(slot); }
  // Headers lie in the receiver's memory, so that polling is local.
  TUTTI_INLINE u64 header_at(int from, u32 round) const {
    return HEADERS_AT + (round % 2 * members + from) * HEADER_BYTES;
  }
  TUTTI_INLINE Address header(int from, int to, u32 round) const { return scratch_of(to) + header_at(from, round); }
};

// The word that opens a member's scratch. It is in device memory, so that graphs can replay.
struct TeamWord {
  // Twice the calls so far, and one more during a call.
  u32 calls;
  u32 round;
};

// What a member says in each round. Every header is written whole, so none is old enough for its round to come again.
struct Header {
  Signature signature;
  // The algorithm above the offset of the source in the heap.
  u64 chosen;
};

constexpr u64 ALGORITHM_BITS = ~0ull << 56;

// One collective, as all threads of its scope know it.
template <class Scope>
struct Rounds {
  const TeamState& team;
  Signature signature;
  TeamWord word;

  TUTTI_INLINE CallerIn<Heap> caller() const { return team.heap.caller(word.calls / 2 + 1); }

  TUTTI_INLINE bool open() {
    u64 found = 0;
    if (Scope::rank() == 0) {
      found = atomicAdd(&global<u64>(team.scratch_of(team.me)), 1);
      // A call that failed has left the word as it was during it.
      if (team.heap.has_stopped()) found |= 1;
      else if (found % 2) team.heap.refuse(FaultKind::TeamIsBusy);
    }
    word = bit_cast<TeamWord>(Scope::share(found));
    if (word.calls % 2) Scope::sync();
    return word.calls % 2 == 0;
  }

  TUTTI_INLINE bool close() {
    if (Scope::rank() == 0)
      global<volatile u64>(team.scratch_of(team.me)) = bit_cast<u64>(TeamWord{word.calls + 2, word.round});
    return Scope::sync(), true;
  }

  // Writes the scratch of a member on another host.
  template <class Callers>
  TUTTI_INLINE bool push_remotely(int rank, u64 offset, Address from, u64 bytes) const {
    RemoteCall call = RemoteCall::of_bytes(RemoteCall::PUT, offset, bytes, team.pe_of(rank), team.name);
    return call_remotely<Callers>(caller(), team.heap.remote_queue(), call, from, 1);
  }

  TUTTI_INLINE u64 route_of(int rank) const {
    return peek(team.header(rank, team.me, word.round) + 2 * sizeof(Packet)).data();
  }

  // Publishes what the scope has read and written, and waits for the same from every peer. All must have the same
  // signature, and the same `compared` bits of their routes.
  TUTTI_INLINE bool meet(u64 chosen = 0, u64 compared = ~0ull) {
    u32 round = ++word.round;
    Header own = {signature, chosen};
    bool is_well = true, has_come = true;
    Scope::sync();
    // A thread that has no peer leaves the fences to those that do.
    bool has_no_peer = Scope::rank() == team.me && 1 < team.members && team.members <= Scope::size();
    if (Scope::rank() < team.members && !has_no_peer) {
      release(team.heap.reach);
      for_each_peer([&](int peer) {
        if (team.is_remote(peer)) {
          Packet packets[] = {Packet::of(own.signature.word[0], round), Packet::of(own.signature.word[1], round),
                              Packet::of(own.chosen, round)};
          return void(has_come &=
                      push_remotely<Thread>(peer, team.header_at(team.me, round), Address(packets), sizeof(packets)));
        }
        Address to = team.header(team.me, peer, round);
        send(to, Packet::of(own.signature.word[0], round));
        send(to + sizeof(Packet), Packet::of(own.signature.word[1], round));
        send(to + 2 * sizeof(Packet), Packet::of(own.chosen, round));
      });
      for_each_peer([&](int peer) {
        Address from = team.header(peer, team.me, round);
        Packet count, kind, theirs;
        has_come = has_come && wait_until(caller(), [&] {
                     count = peek(from), kind = peek(from + sizeof(Packet)), theirs = peek(from + 2 * sizeof(Packet));
                     return count.is_of(round) && kind.is_of(round) && theirs.is_of(round) ? NOBODY : team.pe_of(peer);
                   });
        is_well = is_well && has_come && count.data() == signature.word[0] && kind.data() == signature.word[1] &&
                  !((theirs.data() ^ chosen) & compared);
      });
      acquire(team.heap.reach);
    }
    if (Scope::all(is_well)) return true;
    has_come = Scope::all(has_come);
    if (Scope::rank() == 0) fail(team, caller().number, round, own, compared, has_come);
    return Scope::sync(), false;
  }

  template <class Body>
  TUTTI_INLINE void for_each_peer(Body body) const {
#pragma unroll 1
    for (int peer = Scope::rank(); peer < team.members; peer += Scope::size())
      if (peer != team.me) body(peer);
  }

  // If all headers have come, they differ. The report has a signature for each PE, and zeros for those of other teams.
  TUTTI_OUTLINE static void fail(TeamState team, u64 number, u32 round, Header own, u64 compared, bool has_come) {
    CallerIn<Heap> caller = team.heap.caller(number);
    auto header_of = [&](int rank) -> Header {
      Address at = team.header(rank, team.me, round);
      return rank == team.me
                 ? own
                 : Header{{peek(at).data(), peek(at + sizeof(Packet)).data()}, peek(at + 2 * sizeof(Packet)).data()};
    };
    bool calls_differ = false;
    for (int rank = 0; has_come && rank < team.members; ++rank)
      for (int at = 0; at < 2; ++at) calls_differ |= header_of(rank).signature.word[at] != own.signature.word[at];
    if (has_come)
      report(caller, calls_differ ? FaultKind::TeamMismatch : FaultKind::UnlikeRoutes, [&](volatile Fault& fault) {
        for (int pe = 0; pe < team.heap.ranks; ++pe) fault.signatures[pe].word[1] = 0;
        for (int rank = 0; rank < team.members; ++rank) {
          Header theirs = header_of(rank);
          fault.signatures[team.pe_of(rank)].word[0] =
              calls_differ ? theirs.signature.word[0] : theirs.chosen & compared;
          fault.signatures[team.pe_of(rank)].word[1] = theirs.signature.word[1];
        }
      });
    give_up(caller);
  }
};

}  // namespace tutti
