// The hierarchy of threads that the body of `Task::launch_cuda` is given. Each level has the thread's rank in it, its size
// in threads, and a barrier.
#include "tutti.cuh"

namespace threads {

struct Warp {
  __device__ unsigned rank() const;
  // A block's last warp may be short.
  __device__ unsigned size() const;
  __device__ void sync() const { tutti::warp_sync(); }
};

struct Block {
  __device__ unsigned rank() const { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
  __device__ unsigned size() const { return blockDim.x * blockDim.y * blockDim.z; }
  __device__ void sync() const { __syncthreads(); }
  __device__ Warp inner() const { return {}; }
};

__device__ inline unsigned Warp::rank() const { return Block().rank() % tutti::WARP_THREADS; }
__device__ inline unsigned Warp::size() const { return min(unsigned(tutti::WARP_THREADS), Block().size() - Block().rank() + rank()); }

// Its blocks may run one after another, so it has no barrier.
struct Grid {
  __device__ size_t block() const { return (size_t(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
  __device__ size_t blocks() const { return size_t(gridDim.x) * gridDim.y * gridDim.z; }
  __device__ size_t rank() const { return block() * inner().size() + inner().rank(); }
  __device__ size_t size() const { return blocks() * inner().size(); }
  __device__ Block inner() const { return {}; }
};

// That of a cooperative launch.
struct CooperativeGrid : Grid {
  // How often blocks have come to a barrier. It starts at 0.
  unsigned long long* arrivals;

  // A block's first thread arrives for it. The fences order the block's accesses on either side.
  __device__ void sync() const {
    __syncthreads();
    if (inner().rank() == 0) {
      tutti::fence(tutti::MemoryScope::Gpu);
      const unsigned long long all = (atomicAdd(arrivals, 1ull) / blocks() + 1) * blocks();
      while (*static_cast<volatile unsigned long long*>(arrivals) < all) tutti::sleep_nanoseconds(20);
      tutti::fence(tutti::MemoryScope::Gpu);
    }
    __syncthreads();
  }
};

}  // namespace threads
