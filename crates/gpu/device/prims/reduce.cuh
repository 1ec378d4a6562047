// The one loop of every reduction: it loads a vector of each source, combines them, and stores the result. It does not
// synchronise. A thread reads a place before it writes that place, so a destination may be a source.
//
// - A *load policy* has `sources()`, and gives a source's vectors by `with_load` or `load_ragged`. `is_ragged` says
//   which of the two a thread needs, with so many bytes left.
// - An *arithmetic* takes a batch of vectors and its `Tree`, and returns a result of any type.
// - A *store policy* takes that result, by `store` or `store_ragged`.
#pragma once
#include "prims/access.cuh"
#include "prims/scope.cuh"
#include "prims/tree.cuh"

namespace tutti {

// A thread loads ROWS vectors of each source before it uses the first. Unless the rows are UNROLLED, they take turns in
// one copy of the arithmetic, which suits one that knows all types.
//
// Of every `parts` rows from `start` on, this scope takes the one numbered `part`. `end` may lie in shared memory,
// which spares its registers.
template <class Scope, class Tree, int ROWS, bool UNROLLED, class Arithmetic, class Load, class Store>
TUTTI_INLINE void reduce(Arithmetic arithmetic, Load from, Store to, u64 start, const u64& end, u32 part = 0,
                         u32 parts = 1) {
  static_assert(ROWS == 1 || Tree::HAS_ONE_BATCH, "rows would share the room for waiting results");
  constexpr int BATCH = Tree::BATCH, LOADS = ROWS * BATCH, VECTOR = sizeof(Vector);
  const int stride = parts * Scope::size() * VECTOR, sweep = ROWS * stride;
  typename Tree::Waiting waiting;
#pragma unroll 1
  for (u64 at = start + (part * Scope::size() + Scope::rank()) * VECTOR; at < end; at += sweep) {
    const int left = min(end - at, u64(sweep));
    // Either all of this thread's vectors in the sweep are aligned and whole, or it takes the slow way for each.
    bool is_ragged = false;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) is_ragged |= from.is_ragged(left - row * stride);
#pragma unroll 1
    for (Tree tree = {0, from.sources(), waiting};; tree.first += BATCH) {
      Vector v[LOADS] = {};
      if (is_ragged) {
#pragma unroll 1
        for (int i = 0; i < LOADS; ++i) {
          int offset = i / BATCH * stride;
#pragma unroll
          for (int later = 1; later < LOADS; ++later) v[later - 1] = v[later];
          if (tree.has(i % BATCH) && offset < left)
            v[LOADS - 1] = from.load_ragged(tree.first + i % BATCH, at + offset, left - offset);
        }
      } else {
#pragma unroll
        for (int source = 0; source < BATCH; ++source) {
          if (source > 0 && !tree.has(source)) break;
          from.with_load(tree.first + source, at, [&](auto load) {
#pragma unroll
            for (int row = 0; row < ROWS; ++row)
              if (row == 0 || row * stride < left) v[row * BATCH + source] = load(row * stride);
          });
        }
      }
#pragma unroll(UNROLLED ? ROWS : 1)
      for (int row = 0; row < ROWS; ++row) {
        int offset = row * stride;
        if (offset >= left) break;
        auto result = arithmetic(v, tree);
        if (tree.is_last() && is_ragged) to.store_ragged(at + offset, result, min(left - offset, VECTOR));
        else if (tree.is_last()) to.store(at + offset, result);
#pragma unroll
        for (int i = BATCH; i < LOADS; ++i) v[i - BATCH] = v[i];
      }
      if (tree.is_last()) break;
    }
  }
}

// The arithmetic of one source.
struct Unchanged {
  TUTTI_INLINE Vector operator()(const Vector* batch, Tree<1>) const { return batch[0]; }
};

// Whether a thread with so many bytes left has only a part of a vector.
TUTTI_INLINE bool is_partial(int left) { return u32(left - 1) < sizeof(Vector) - 1; }

// Makes a load policy of a list of `Sources`, which has `sources()`, and `source(index)` as a Cursor or a Pointer.
template <class Sources>
struct LoadFrom {
  const Sources& list;
  bool is_misaligned;

  TUTTI_INLINE int sources() const { return list.sources(); }
  TUTTI_INLINE bool is_ragged(int left) const { return is_misaligned || is_partial(left); }
  template <class Body>
  TUTTI_INLINE void with_load(int index, u64 at, Body body) const {
    (list.source(index) + at).with_load(body);
  }
  TUTTI_INLINE Vector load_ragged(int index, u64 at, int left) const {
    return tutti::load_ragged(list.source(index).at + at, min(left, int(sizeof(Vector))));
  }
};

// The same for a range of whole, aligned vectors. The loop then has no code for others.
template <class Sources>
struct LoadAligned : LoadFrom<Sources> {
  TUTTI_INLINE bool is_ragged(int) const { return false; }
};

// Makes a store policy of a list of `Destinations`, which has `destinations()` and `destination(index)`.
template <class Destinations>
struct StoreTo {
  const Destinations& list;

  TUTTI_INLINE void store(u64 at, Vector result) const {
#pragma unroll 1
    for (int index = 0; index < list.destinations(); ++index) (list.destination(index) + at).store(result);
  }
  TUTTI_INLINE void store_ragged(u64 at, Vector result, int bytes) const {
#pragma unroll 1
    for (int index = 0; index < list.destinations(); ++index)
      tutti::store_ragged(list.destination(index).at + at, result, bytes);
  }
};

}  // namespace tutti
