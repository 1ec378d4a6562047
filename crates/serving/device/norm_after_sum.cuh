// The kernel for rows that an ordinary all-reduce has left in the output.

using Arguments = Norm;

template <class Caller>
TUTTI_INLINE void run(Caller, const Norm& norm, u32 token, u32) {
  const Normalizer normalizer{norm, token};
  Vectors row = load_all(normalizer.row_of(norm.output));
  normalizer.finish(row);
}
