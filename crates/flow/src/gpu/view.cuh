// What the source of every task's kernel starts with.

// Up to three dimensions in row-major order. It mirrors the start of `Slot` in plan/slot.rs. Data that is only read is a
// View<const T>.
template <class T>
struct View {
  T* data;
  size_t shape[3];
  // The elements from one index to the next, in the first two dimensions. A tile's rows may lie apart.
  size_t stride[2];

  __device__ size_t size() const { return shape[0] * shape[1] * shape[2]; }
  __device__ T& operator()(size_t i, size_t j = 0, size_t k = 0) const { return data[i * stride[0] + j * stride[1] + k]; }
  // Counts the elements in row-major order.
  __device__ T& operator[](size_t at) const {
    if (stride[1] == shape[2] && stride[0] == shape[1] * shape[2]) return data[at];
    return (*this)(at / shape[2] / shape[1], at / shape[2] % shape[1], at % shape[2]);
  }
};

namespace flow {

// Generated code calls each type what Rust does.
using i8 = signed char;   using i16 = short;           using i32 = int;       using i64 = long long;           using isize = i64;
using u8 = unsigned char; using u16 = unsigned short;  using u32 = unsigned;  using u64 = unsigned long long;  using usize = size_t;
using f32 = float;        using f64 = double;          using F8E4M3 = u8;     using F8E5M2 = u8;

__device__ inline size_t thread_in_grid() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline size_t threads_in_grid() { return size_t(gridDim.x) * blockDim.x; }

struct Shape {
  size_t extent[3], start[3];
};

// Calls `body` with this thread's indices. Neighbouring threads take neighbouring ones.
template <int DIMENSIONS, class Body>
__device__ void for_each(Shape shape, Body body) {
  size_t row = shape.extent[2], plane = shape.extent[1] * row;
  for (size_t at = thread_in_grid(); at < shape.extent[0] * plane; at += threads_in_grid()) {
    if constexpr (DIMENSIONS == 1) body(shape.start[0] + at);
    else if constexpr (DIMENSIONS == 2) body(shape.start[0] + at / plane, shape.start[1] + at % plane);
    else body(shape.start[0] + at / plane, shape.start[1] + at % plane / row, shape.start[2] + at % row);
  }
}

// This thread's part of a reduction. One of a single element stays in a register until the thread ends.
template <class T, bool IS_SINGLE>
struct Part {
  View<T> home;
  T single;

  __device__ Part(View<T> first) : home(first) {
    home.data += thread_in_grid() * home.size();
    if (IS_SINGLE) single = home[0];
  }
  __device__ operator View<T>() { return IS_SINGLE ? View<T>{&single, {1, 1, 1}, {1, 1}} : home; }
  __device__ ~Part() {
    if (IS_SINGLE) home[0] = single;
  }
};

}  // namespace flow
