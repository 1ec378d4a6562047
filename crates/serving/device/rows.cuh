// Rows of elements of the format F, of which a thread holds whole vectors. Past a row's end those have zeros.
// src/kernel.rs puts this crate's files together, inside the namespace `custom`.

using Threads = FullBlock<THREADS>;
constexpr u32 WARPS = THREADS / WARP_THREADS;
constexpr u32 ELEMENT = sizeof(F::Element), VECTOR_ELEMENTS = sizeof(Vector) / ELEMENT;
using Values = Array<float, VECTOR_ELEMENTS>;

TUTTI_INLINE u32 divide_up(u32 count, u32 by) { return (count + by - 1) / by; }

TUTTI_OUTLINE Vector load_part(Address at, u32 bytes) { return load_ragged(at, bytes); }
TUTTI_OUTLINE void store_part(Address at, Vector vector, u32 bytes) { store_ragged(at, vector, bytes); }

struct Row {
  Address start;
  u32 width;

  // The row of this token among `rows`, which may be 0.
  TUTTI_INLINE static Row of(Address rows, u64 token, u32 width) {
    return {rows + token * width * ELEMENT, rows ? width : 0};
  }
  // How many of the row's elements lie in the vector with this index.
  TUTTI_INLINE u32 elements_in(u32 index) const {
    return min(width - min(width, index * VECTOR_ELEMENTS), VECTOR_ELEMENTS);
  }
  TUTTI_INLINE bool is_whole(u32 index) const {
    return start % sizeof(Vector) == 0 && elements_in(index) == VECTOR_ELEMENTS;
  }

  TUTTI_INLINE Vector load(u32 index) const {
    const Address at = start + index * sizeof(Vector);
    if (is_whole(index)) return tutti::load(at, CachePolicy::Soon);
    return elements_in(index) ? load_part(at, elements_in(index) * ELEMENT) : Vector{};
  }
  TUTTI_INLINE void store(u32 index, Vector vector) const {
    const Address at = start + index * sizeof(Vector);
    if (is_whole(index)) tutti::store(at, vector, CachePolicy::Soon);
    else if (elements_in(index)) store_part(at, vector, elements_in(index) * ELEMENT);
  }
};

TUTTI_INLINE Values widen(Vector vector) {
  Values values;
#pragma unroll
  for (int at = 0; at < VECTOR_ELEMENTS; ++at)
    values.at[at] = F::widen(vector.word[at / F::ELEMENTS], at % F::ELEMENTS);
  return values;
}

// Rounds to the format To. The result opens the vector.
template <class To = F>
TUTTI_INLINE Vector narrow(const Values& values) {
  Vector vector = {};
#pragma unroll
  for (int word = 0; word < VECTOR_ELEMENTS / To::ELEMENTS; ++word) {
    float elements[To::ELEMENTS];
#pragma unroll
    for (int at = 0; at < To::ELEMENTS; ++at) elements[at] = values.at[word * To::ELEMENTS + at];
    vector.word[word] = To::narrow(elements);
  }
  return vector;
}

template <class Operation>
TUTTI_INLINE Values zip(Values left, const Values& right, Operation operation) {
#pragma unroll
  for (int at = 0; at < VECTOR_ELEMENTS; ++at) left.at[at] = operation(left.at[at], right.at[at]);
  return left;
}

// The bits of the greatest magnitude, by which a NaN is the greatest.
TUTTI_INLINE int greatest_magnitude(const Values& values) {
  int greatest = 0;
#pragma unroll
  for (float value : values.at) greatest = max(greatest, bit_cast<int>(value) & 0x7fffffff);
  return greatest;
}

TUTTI_INLINE float scale_for(int magnitude) { return bit_cast<float>(max(magnitude, bit_cast<int>(1e-10f))) / 448.0f; }

constexpr u32 GROUP = 128, GROUP_THREADS = GROUP / VECTOR_ELEMENTS;

// The scale of the group that this thread's vector is in. All threads of a warp call this, with vectors in a row.
TUTTI_INLINE float scale_of_group(const Values& values) {
  int greatest = greatest_magnitude(values);
#pragma unroll
  for (int gap = 1; gap < GROUP_THREADS; gap *= 2) greatest = max(greatest, int(warp_exchange(greatest, gap)));
  return scale_for(greatest);
}

TUTTI_INLINE Vector quantize(Values values, float scale) {
  const float inverse = 1.0f / scale;
#pragma unroll
  for (float& value : values.at) value = product_of(value, inverse);
  return narrow<F8<3>>(values);
}

// Stores what `quantize` has made of the vector with this index, in a row of e4m3.
TUTTI_INLINE void store_quantized(Row row, u32 index, Vector quantized) {
  using Bits = Array<u32, VECTOR_ELEMENTS / 4>;
  const Address at = row.start + index * VECTOR_ELEMENTS;
  if (row.is_whole(index)) global<BitsOf<Bits>>(at) = BitsOf<Bits>(u64(quantized.word[1]) << 32 | quantized.word[0]);
  else if (row.elements_in(index)) store_part(at, quantized, row.elements_in(index));
}

// The first thread of each group stores its scale.
TUTTI_INLINE void store_group_scale(Address scales, u32 width, u32 index, float scale) {
  if (index % GROUP_THREADS == 0 && index * VECTOR_ELEMENTS < width)
    global<float>(scales + index / GROUP_THREADS * sizeof(float)) = scale;
}
