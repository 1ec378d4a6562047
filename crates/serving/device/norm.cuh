// What follows the ranks' sum: the bias, the residual, the norm and the quantisation. A block has one row, and each of
// its threads has VECTORS of that.

// These mirror the types in src/norm, which documents the fields.
enum class Scaling : u32 { Static, Row, Group };

struct Norm {
  Address input, output, residual, new_residual, bias, weight, quantized, scales;
  u32 width;
  Scaling scaling;
  float epsilon, weight_offset;
};

// Whatever the outputs hold, nothing takes them for addresses.
template <class Arguments>
TUTTI_INLINE void run_after_failure(const Arguments&, u32, u32) {}

using Vectors = Array<Vector, VECTORS>;

// Calls `body(own, index)` for each of the thread's vectors, with its number there and in the row.
template <class Body>
TUTTI_INLINE void for_each_vector(Body body) {
#pragma unroll
  for (int own = 0; own < VECTORS; ++own) body(own, own * THREADS + threadIdx.x);
}

TUTTI_INLINE Vectors load_all(Row row) {
  Vectors vectors;
  for_each_vector([&](int own, u32 index) { vectors.at[own] = row.load(index); });
  return vectors;
}

// A row that is loaded long before its use, if there are registers for that.
struct Prefetched {
  static constexpr bool IS_HELD = VECTORS <= 2;
  Row row;
  Array<Vector, IS_HELD ? VECTORS : 1> held;

  TUTTI_INLINE explicit Prefetched(Row row) : row(row) {
    if constexpr (IS_HELD) for_each_vector([&](int own, u32 index) { held.at[own] = row.load(index); });
  }
  TUTTI_INLINE Values values(int own, u32 index) const {
    return widen(IS_HELD ? held.at[IS_HELD ? own : 0] : row.load(index));
  }
};

template <int COUNT>
TUTTI_INLINE float sum_in_thread(Array<float, COUNT> terms) {
  return Tree<COUNT>{0, COUNT}.join_batch(terms.at, [](float left, float right) { return sum_of(left, right); });
}

TUTTI_INLINE float sum_in_warp(float sum) {
#pragma unroll
  for (int gap = 1; gap < WARP_THREADS; gap *= 2)
    sum = sum_of(sum, bit_cast<float>(warp_exchange(bit_cast<u32>(sum), gap)));
  return sum;
}

// By the fixed tree over the row's elements. The zeros past its end change nothing.
TUTTI_INLINE float sum_of_squares(const Vectors& row) {
  constexpr int PARTS = VECTORS * WARPS, EACH = PARTS > WARP_THREADS ? PARTS / WARP_THREADS : 1;
  __shared__ float parts[PARTS];
  for_each_vector([&](int own, u32 index) {
    const Values values = widen(row.at[own]);
    const float sum =
        sum_in_warp(sum_in_thread(zip(values, values, [](float a, float b) { return product_of(a, b); })));
    if (FullWarp::rank() == 0) parts[index / WARP_THREADS] = sum;
  });
  Threads::sync();
  Array<float, EACH> terms;
#pragma unroll
  for (int at = 0; at < EACH; ++at)
    terms.at[at] = FullWarp::rank() < PARTS ? parts[FullWarp::rank() * EACH + at] : 0.0f;
  return sum_in_warp(sum_in_thread(terms));
}

TUTTI_INLINE float scale_of_row(const Vectors& row) {
  __shared__ int of_warp[WARPS];
  int greatest = 0;
  for_each_vector([&](int own, u32) { greatest = max(greatest, greatest_magnitude(widen(row.at[own]))); });
  greatest = warp_max(greatest);
  if (FullWarp::rank() == 0) of_warp[threadIdx.x / WARP_THREADS] = greatest;
  Threads::sync();
  return scale_for(warp_max(of_warp[FullWarp::rank() % WARPS]));
}

TUTTI_INLINE void quantize_row(const Norm& norm, u64 token, const Vectors& row) {
  const Address scales =
      norm.scales + token * (norm.scaling == Scaling::Group ? divide_up(norm.width, GROUP) : 1) * sizeof(float);
  float scale = 0;
  if (norm.scaling == Scaling::Static) scale = global<float>(norm.scales);
  if (norm.scaling == Scaling::Row) scale = scale_of_row(row);
  if (norm.scaling == Scaling::Row && threadIdx.x == 0) global<float>(scales) = scale;
  for_each_vector([&](int own, u32 index) {
    const Values values = widen(row.at[own]);
    if (norm.scaling == Scaling::Group) store_group_scale(scales, norm.width, index, scale = scale_of_group(values));
    store_quantized({norm.quantized + token * norm.width, norm.width}, index, quantize(values, scale));
  });
}

// Making one starts the loads that do not depend on the sum.
struct Normalizer {
  const Norm& norm;
  const u64 token;
  const Prefetched residual{row_of(norm.residual)}, weight{Row::of(norm.weight, 0, norm.width)};

  TUTTI_INLINE Row row_of(Address rows) const { return Row::of(rows, token, norm.width); }

  // A thread reads each place before it writes that place, so outputs may be inputs.
  TUTTI_INLINE void finish(Vectors& row) const {
    for_each_vector([&](int own, u32 index) {
      auto add = [](float left, float right) { return sum_of(left, right); };
      Values values = widen(row.at[own]);
      if (norm.bias) values = zip(values, widen(Row{norm.bias, norm.width}.load(index)), add);
      if (norm.residual) values = zip(values, residual.values(own, index), add);
      row.at[own] = narrow(values);
    });
    for_each_vector([&](int own, u32 index) { row_of(norm.new_residual).store(index, row.at[own]); });
    if (norm.weight) {
      const float factor = 1.0f / sqrtf(sum_of(sum_of_squares(row) / float(norm.width), norm.epsilon));
      for_each_vector([&](int own, u32 index) {
        row.at[own] = narrow(zip(widen(row.at[own]), weight.values(own, index), [&](float value, float weight) {
          return product_of(product_of(value, factor), sum_of(norm.weight_offset, weight));
        }));
      });
    }
    for_each_vector([&](int own, u32 index) { row_of(norm.output).store(index, row.at[own]); });
    if (norm.quantized) quantize_row(norm, token, row);
  }
};
