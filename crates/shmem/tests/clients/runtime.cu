// kernels.cuh through CUDA's runtime, as most programs are built. Run it as 2 or more PEs.
// These are names that programs like to define.
#define TYPE float
#define SIZE 7
#include "kernels.cuh"

// Its bounds must reach all that it calls, also where device code is linked.
__global__ void __launch_bounds__(1024) halves(__half* data, __nv_bfloat16* more) {
  nvshmemx_half_sum_reduce_warp(NVSHMEM_TEAM_WORLD, data, data, 1);
  nvshmemx_bfloat16_max_reduce_warp(NVSHMEM_TEAM_WORLD, more, more, 1);
}

int main() {
  nvshmem_init();
  int me = nvshmem_my_pe(), pes = nvshmem_n_pes(), gpus = 1;
  cudaGetDeviceCount(&gpus), cudaSetDevice(me % gpus);
  auto* words = static_cast<uint64_t*>(nvshmem_calloc(2048, 8));
  auto* data = static_cast<__half*>(nvshmem_malloc(4));
  auto* more = reinterpret_cast<__nv_bfloat16*>(data + 1);
  nvshmem_half_p(data, __half(1.5f), me), nvshmem_bfloat16_p(more, __nv_bfloat16(float(me)), me);
  nvshmem_team_t reversed;
  nvshmem_team_split_strided(NVSHMEM_TEAM_WORLD, pes - 1, -1, pes, nullptr, 0, &reversed);
  void* arguments[] = {&words, &reversed};
  bool is_right = nvshmemx_collective_launch((void*)in_kernel, 1 << 20, 96, arguments, 0, 0) != 0;
  is_right &= !nvshmemx_collective_launch((void*)in_kernel, 1, 96, arguments, 0, 0);
  halves<<<1, 32>>>(data, more);
  is_right &= !cudaDeviceSynchronize() && nvshmem_uint64_g(words, me) == 16;
  is_right &= float(nvshmem_half_g(data, me)) == 1.5f * pes && float(nvshmem_bfloat16_g(more, me)) == pes - 1;
  nvshmem_finalize();
  return !is_right;
}
