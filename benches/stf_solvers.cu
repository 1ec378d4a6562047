// Times CUDASTF on the programs of flow_solvers.rs, which says what the columns are. scripts/compare-stf builds it.
#include <cublas_v2.h>
#include <cusolverDn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cuda/experimental/stf.cuh>
#include <vector>

namespace stf = cuda::experimental::stf;
using Matrix = stf::slice<double, 2>;
using stf::cuda_safe_call;

constexpr int SWEEPS = 400, TILE = 1024, TILES = 24;

// Its first dimension is the contiguous one. The host tests for convergence, since this version has no loop on the
// device.
double jacobi(size_t side) {
  stf::context context;
  auto a = context.logical_data(stf::shape_of<Matrix>(side, side)), b = context.logical_data(a.shape());
  auto change = context.logical_data(stf::shape_of<stf::scalar_view<double>>());
  context.parallel_for(a.shape(), a.write(), b.write())->*[] __device__(size_t j, size_t i, Matrix a, Matrix b) {
    a(j, i) = b(j, i) = i == 0;
  };
  double last = 1;
  for (int sweep = 1; sweep <= SWEEPS && last > 0; ++sweep, std::swap(a, b)) {
    context.parallel_for(stf::inner<1>(a.shape()), a.read(), b.rw(), change.reduce(stf::reducer::maxval<double>{}))
            ->*[] __device__(size_t j, size_t i, auto old, auto next, double& change) {
                  next(j, i) = (old(j, i - 1) + old(j, i + 1) + old(j - 1, i) + old(j + 1, i)) / 4;
                  change = fmax(change, fabs(next(j, i) - old(j, i)));
                };
    if (sweep % 2 == 0) last = context.wait(change);
  }
  context.finalize();
  return last;
}

double cholesky(cublasHandle_t blas, cusolverDnHandle_t solver) {
  stf::context context;
  const double one = 1, minus_one = -1;
  std::vector<std::vector<stf::logical_data<Matrix>>> a(TILES);
  for (size_t i = 0; i < TILES; ++i)
    for (size_t j = 0, below; below = (i - j) * TILE, j <= i; ++j) {
      auto& tile = a[i].emplace_back(context.logical_data(stf::shape_of<Matrix>(TILE, TILE)));
      context.parallel_for(tile.shape(), tile.write())->*[below] __device__(size_t row, size_t column, Matrix tile) {
        const double distance = fabs(double(below + row) - double(column));
        tile(row, column) = 1 / (1 + distance) + 2 * (distance == 0);
      };
    }
  auto work = context.logical_data(stf::shape_of<Matrix>(TILE, TILE));
  auto info = context.logical_data(stf::shape_of<stf::slice<int>>(1));
  for (int k = 0; k < TILES; ++k) {
    context.task(a[k][k].rw(), work.write(), info.write())->*[&](cudaStream_t stream, auto a, auto work, auto info) {
      cuda_safe_call(cusolverDnSetStream(solver, stream));
      cuda_safe_call(cusolverDnDpotrf(solver, CUBLAS_FILL_MODE_LOWER, TILE, a.data_handle(), TILE, work.data_handle(),
                                      TILE * TILE, info.data_handle()));
    };
    for (int i = k + 1; i < TILES; ++i) {
      context.task(a[k][k].read(), a[i][k].rw())->*[&](cudaStream_t stream, auto a, auto b) {
        cuda_safe_call(cublasSetStream(blas, stream));
        cuda_safe_call(cublasDtrsm(blas, CUBLAS_SIDE_RIGHT, CUBLAS_FILL_MODE_LOWER, CUBLAS_OP_T, CUBLAS_DIAG_NON_UNIT,
                                   TILE, TILE, &one, a.data_handle(), TILE, b.data_handle(), TILE));
      };
      for (int j = k + 1; j <= i; ++j)
        context.task(a[i][k].read(), a[j][k].read(), a[i][j].rw())->*[&](cudaStream_t stream, auto a, auto b, auto c) {
          cuda_safe_call(cublasSetStream(blas, stream));
          cuda_safe_call(cublasDgemm(blas, CUBLAS_OP_N, CUBLAS_OP_T, TILE, TILE, TILE, &minus_one, a.data_handle(),
                                     TILE, b.data_handle(), TILE, &one, c.data_handle(), TILE));
        };
    }
  }
  double last = 0;
  context.task(a.back().back().read())->*[&](cudaStream_t stream, auto tile) {
    cuda_safe_call(
        cudaMemcpyAsync(&last, tile.data_handle() + TILE * TILE - 1, sizeof last, cudaMemcpyDefault, stream));
  };
  context.finalize();
  return last;
}

template <class Run>
void report(const char* name, Run run) {
  const double check = run();
  double times[3];
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    run();
    time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(times, times + 3);
  printf("%s,%.2f,%.9e\n", name, times[1], check);
  fflush(stdout);
}

int main() {
  puts("# program,ms,check");
  report("jacobi_256", [] { return jacobi(256); });
  report("jacobi_8192", [] { return jacobi(8192); });
  cublasHandle_t blas;
  cusolverDnHandle_t solver;
  cuda_safe_call(cublasCreate(&blas));
  cuda_safe_call(cusolverDnCreate(&solver));
  report("cholesky", [&] { return cholesky(blas, solver); });

  // The pool would keep the earlier runs' memory.
  cudaMemPool_t pool;
  size_t free, total;
  void* filler;
  cuda_safe_call(cudaDeviceSynchronize());
  cuda_safe_call(cudaDeviceGetDefaultMemPool(&pool, 0));
  cuda_safe_call(cudaMemPoolTrimTo(pool, 0));
  cuda_safe_call(cudaMemGetInfo(&free, &total));
  cuda_safe_call(cudaMalloc(&filler, free - size_t(TILES) * (TILES + 1) / 2 * TILE * TILE * sizeof(double) / 2));
  report("cholesky_in_half", [&] { return cholesky(blas, solver); });
}
