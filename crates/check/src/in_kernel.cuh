// Makes a case's call from inside a kernel, as a user would, at SCOPE. With ELEMENT and OPERATOR it reduces, and
// otherwise it copies.
#include "tutti.cuh"

using namespace tutti;

// Mirrors `Order` in heap.rs.
struct Order {
  enum Call : int { ALL_REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, ALL_TO_ALL, BARRIER, PUT, GET };
  void *dest, *source;
  // Elements for a reduction, and otherwise bytes.
  u64 count;
  Call call;
  // A root, or the PE of a put or a get.
  int peer;
  int repeats;
};

template <class Scope>
__device__ void repeat(const Team& team, const Order& order) {
#ifndef ELEMENT
  using ELEMENT = char;
#endif
  auto *dest = static_cast<ELEMENT*>(order.dest), *source = static_cast<ELEMENT*>(order.source);
  for (int turn = 0; turn < order.repeats; ++turn) {
#ifdef OPERATOR
    if (order.call == Order::ALL_REDUCE) team.all_reduce<OPERATOR, Scope>(dest, source, order.count);
    if (order.call == Order::REDUCE_SCATTER) team.reduce_scatter<OPERATOR, Scope>(dest, source, order.count);
#else
    if (order.call == Order::BROADCAST) team.broadcast<Scope>(dest, source, order.count, order.peer);
    if (order.call == Order::ALL_GATHER) team.all_gather<Scope>(dest, source, order.count);
    if (order.call == Order::ALL_TO_ALL) team.all_to_all<Scope>(dest, source, order.count);
    if (order.call == Order::BARRIER) team.barrier<Scope>();
    if (order.call == Order::PUT) team.heap.put<Scope>(dest, source, order.count, order.peer), team.heap.quiet();
    if (order.call == Order::GET) team.heap.get<Scope>(dest, source, order.count, order.peer);
#endif
  }
}

extern "C" __global__ void __launch_bounds__(256) calls(const Team team, const Order order) {
  repeat<SCOPE>(team, order);
}
