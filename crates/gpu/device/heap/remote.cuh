// The queue through which a PE's kernels reach other hosts. It lies in pinned memory, where a thread of the host makes
// the calls in order: see heap/remote_queue.rs.
//
// A scope takes a ticket, waits for that ticket's turn at its slot, fills the slot, and marks it ready. The queue opens
// with the number of calls that are complete. Whoever reads a slot's data passes its turn on.
#pragma once
#include "prims/copy.cuh"
#include "prims/wait.cuh"

namespace tutti {

// It mirrors `RemoteCall` in abi/heap.rs, which documents the fields.
struct RemoteCall {
  static constexpr long long PUT = -1, GET = -2;
  u64 part, offset;
  long long stride;
  u64 count, operand, expected;
  u32 element_bytes, pe;
  long long kind;

  TUTTI_INLINE static RemoteCall of_bytes(long long kind, u64 offset, u64 bytes, int pe, u64 part = 0) {
    return {part, offset, 1, bytes, 0, 0, 1, u32(pe), kind};
  }
};

struct RemoteQueue {
  static constexpr u64 SLOTS = 256, HEAD_BYTES = 128, DATA_AT = 64 << 10, DATA_BYTES = 32 << 10, NO_TICKET = ~0ull;
  struct Head {
    u64 turn, ready;
    RemoteCall call;
  };
  // The count of tickets lies in device memory.
  Address start, tickets;

  TUTTI_INLINE Head& head(u64 ticket) const { return global<Head>(start + (1 + ticket % SLOTS) * HEAD_BYTES); }
  TUTTI_INLINE Address data(u64 ticket) const { return start + DATA_AT + ticket % SLOTS * DATA_BYTES; }

  // Waits until a word that the host writes has reached `least`.
  template <class Owner>
  TUTTI_INLINE static bool await(CallerIn<Owner> caller, Address word, u64 least, int pe) {
    bool has_come = !caller.comm.has_stopped() &&
                    wait_until(caller, [&] { return global<volatile u64>(word) >= least ? NOBODY : pe; });
    if (has_come) acquire(MemoryScope::System);
    else give_up(caller);
    return has_come;
  }

  // Copies between a slot and this PE's elements, which lie `stride` apart.
  template <class Scope>
  TUTTI_INLINE static void move(const RemoteCall& call, Address slot, Address own, long long stride) {
    const bool gives = call.kind == RemoteCall::PUT;
    const u64 size = call.element_bytes;
    if (stride == 1) return copy_bytes<Scope>(gives ? slot : own, gives ? own : slot, call.count * size);
#pragma unroll 1
    for (long long at = Scope::rank(); u64(at) < call.count; at += Scope::size()) {
      Address packed = slot + at * size, element = own + at * stride * size;
      copy_bytes<Thread>(gives ? packed : element, gives ? element : packed, size);
    }
  }
};

// Makes a call, a slot at a time, and waits until it is complete. An atomic leaves the old value at `own`.
template <class Scope, class Owner>
TUTTI_OUTLINE bool call_remotely(CallerIn<Owner> caller, RemoteQueue queue, RemoteCall call, Address own,
                                 long long stride) {
  const bool is_first = Scope::rank() == 0, gives = call.kind == RemoteCall::PUT;
  Scope::sync();
#pragma unroll 1
  for (u64 left = call.count; left;) {
    call.count = min(left, RemoteQueue::DATA_BYTES / call.element_bytes);
    left -= call.count;
    u64 ticket = is_first ? atomicAdd(&global<u64>(queue.tickets), 1) : 0;
    if (is_first && !queue.await(caller, Address(&queue.head(ticket).turn), ticket / queue.SLOTS, call.pe))
      ticket = queue.NO_TICKET;
    ticket = Scope::share(ticket);
    if (gives && ticket != queue.NO_TICKET) RemoteQueue::move<Scope>(call, queue.data(ticket), own, stride);
    Scope::sync();
    if (ticket == queue.NO_TICKET) return false;
    RemoteQueue::Head& head = queue.head(ticket);
    if (is_first)
      head.call = call, release(MemoryScope::System), global<volatile u64>(Address(&head.ready)) = ticket + 1;
    // Calls complete in order, so a put waits only for its last.
    if ((!gives || !left) && !Scope::all(!is_first || queue.await(caller, queue.start, ticket + 1, call.pe)))
      return false;
    if (!gives) {
      RemoteQueue::move<Scope>(call, queue.data(ticket), own, stride);
      Scope::sync();
      if (is_first) release(MemoryScope::System), global<volatile u64>(Address(&head.turn)) = ticket / queue.SLOTS + 1;
    }
    call.offset += call.count * call.stride * call.element_bytes, own += call.count * stride * call.element_bytes;
  }
  return true;
}

}  // namespace tutti
