// The kernel for rows that an ordinary all-reduce has left in the output.

using Arguments = Norm;

// As many as fit with no register spilled: a block spends most of its time waiting for its loads.
constexpr u32 RESIDENT_BLOCKS = VECTORS == 1 ? 3 : VECTORS == 2 ? 2 : 1;

template <class Caller>
TUTTI_INLINE void run(Caller, const Norm& norm, u32 token, u32) {
  const Normalizer normalizer{norm, token};
  Vectors row = load_all(normalizer.row_of(norm.output));
  normalizer.finish(row);
}
