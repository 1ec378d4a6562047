/* NVSHMEM's host calls from C, and a module that is loaded at run time. Run it as 2 or more PEs, with the image of
 * kernels.cuh as its argument. */
#include <nvshmem.h>
#include <nvshmemx.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "calls.c:%d: %s\n", __LINE__, #holds), exit(1)))
#define REFUSED(call, words) CHECK((call) && strstr(tutti_shmem_last_error(), words))
enum { CHECKS_IN_KERNEL = 16 };

static int peek(const int* element) { return nvshmem_int_g(element, nvshmem_my_pe()); }

static void one_sided(int me, int pes, int* source, int* dest, uint64_t* words, CUstream stream) {
  int next = (me + 1) % pes, previous = (me + pes - 1) % pes, got[3];
  nvshmemx_int_iput_on_stream(dest + 100, source + 9, 2, -1, 3, next, stream);
  nvshmemx_short_p_on_stream((short*)(dest + 200) + 1, 0x1234, next, stream);
  nvshmemx_int_put_signal_on_stream(dest, source, 100, words, 7, NVSHMEM_SIGNAL_SET, next, stream);
  nvshmemx_signal_wait_until_on_stream(words, NVSHMEM_CMP_GE, 7, stream);
  CHECK(nvshmemx_int_g_on_stream(dest + 99, me, stream) == 1000 * previous + 99);
  CHECK(peek(dest + 104) == 1000 * previous + 7 && peek(dest + 200) == 0x12340000);
  nvshmem_get32_nbi(got, source + 5, 3, next);
  nvshmem_quiet();
  CHECK(got[2] == 1000 * next + 7);
  nvshmem_double_p((double*)words + 1, -2.5, next);
  nvshmem_long_atomic_add((long*)words + 2, -3, 0);
  nvshmem_barrier_all();
  CHECK(nvshmem_double_g((double*)words + 1, me) == -2.5 && nvshmem_long_atomic_fetch((long*)words + 2, 0) == -3 * pes);
}

static void collectives(int me, int pes, int* source, int* dest, nvshmem_team_t reversed, CUstream stream) {
  CHECK(!nvshmem_int_max_reduce(NVSHMEM_TEAM_WORLD, dest, source, 10) && peek(dest + 9) == 1000 * (pes - 1) + 9);
  CHECK(!nvshmem_int_broadcast(reversed, dest, source, 4, pes - 1) && peek(dest + 3) == 3);
  CHECK(!nvshmem_alltoallmem(NVSHMEM_TEAM_WORLD, dest, source, 8) && peek(dest + 3) == 1000 + 2 * me + 1);
  CHECK(!nvshmemx_int_fcollect_on_stream(reversed, dest + 100, source, 2, stream));
  CHECK(!nvshmemx_int_sum_reducescatter_on_stream(NVSHMEM_TEAM_WORLD, dest, source, 5, stream));
  nvshmemx_barrier_all_on_stream(stream);
  CHECK(!cuStreamSynchronize(stream) && peek(dest + 101) == 1000 * (pes - 1) + 1);
  CHECK(peek(dest + 4) == 1000 * pes * (pes - 1) / 2 + pes * (5 * me + 4));
}

int main(int argc, char** argv) {
  CHECK(argc == 2 && nvshmemx_init_status() == NVSHMEM_STATUS_NOT_INITIALIZED);
  REFUSED(!nvshmem_malloc(8), "call nvshmem_init first");
  nvshmem_init();
  int me = nvshmem_my_pe(), on_node = nvshmem_team_my_pe(NVSHMEMX_TEAM_NODE), pes = nvshmem_n_pes(), gpus, values[256];
  CHECK(nvshmemx_init_status() == NVSHMEM_STATUS_IS_BOOTSTRAPPED && pes > 1 && on_node >= 0);
  CUcontext context;
  CUstream stream;
  CHECK(!cuInit(0) && !cuDeviceGetCount(&gpus) && !cuDevicePrimaryCtxRetain(&context, on_node % gpus) && !cuCtxSetCurrent(context));
  CHECK(!cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));

  int *source = nvshmem_malloc(sizeof values), *dest = nvshmem_align(1 << 16, sizeof values);
  uint64_t* words = nvshmem_calloc(2048, 8);
  CHECK(source && (uintptr_t)dest % (1 << 16) == 0 && nvshmemx_init_status() == NVSHMEM_STATUS_IS_INITIALIZED);
  CHECK(nvshmem_ptr(source, me) == source && !nvshmem_ptr(values, me) && !nvshmem_ptr(source, pes) && !nvshmem_malloc(0));
  for (int at = 0; at < 256; ++at) values[at] = 1000 * me + at;
  nvshmem_int_put(source, values, 256, me);

  nvshmem_team_t reversed, row, column, first;
  CHECK(!nvshmem_team_split_strided(NVSHMEM_TEAM_WORLD, pes - 1, -1, pes, NULL, 0, &reversed));
  CHECK(!nvshmem_team_split_strided(reversed, 0, 1, 1, NULL, 0, &first) && (first != NVSHMEM_TEAM_INVALID) == (me == pes - 1));
  CHECK(!nvshmem_team_split_2d(NVSHMEM_TEAM_WORLD, 2, NULL, 0, &row, NULL, 0, &column));
  CHECK(nvshmem_team_my_pe(row) == me % 2 && nvshmem_team_translate_pe(column, me / 2, reversed) == pes - 1 - me);
  nvshmem_team_destroy(row);
  REFUSED(nvshmem_barrier(row), "does not exist");
  REFUSED(nvshmem_team_split_strided(NVSHMEM_TEAM_WORLD, 0, 2, pes, NULL, 0, &row), "no part of a team");
  REFUSED(!nvshmem_malloc((size_t)1 << 50), "the symmetric heap is exhausted");
  REFUSED(!nvshmemx_buffer_register_symmetric(values, 8, 0), "is not from cuMemCreate");

  one_sided(me, pes, source, dest, words, stream);
  collectives(me, pes, source, dest, reversed, stream);

  nvshmem_free(words);
  uint64_t* again = nvshmem_malloc(2048 * 8);
  static char image[1 << 24];
  FILE* file = fopen(argv[1], "rb");
  CUmodule module;
  CUfunction kernel;
  CHECK(again == words && file && fread(image, 1, sizeof image, file) && !cuModuleLoadData(&module, image));
  CHECK(!nvshmemx_cumodule_init(module) && !cuModuleGetFunction(&kernel, module, "in_kernel"));
  nvshmem_barrier_all();
  void* arguments[] = {&words, &reversed};
  CHECK(!cuLaunchKernel(kernel, 1, 1, 1, 96, 1, 1, 0, stream, arguments, NULL) && !cuStreamSynchronize(stream));
  CHECK(!tutti_shmem_check() && nvshmem_uint64_g(words, me) == CHECKS_IN_KERNEL);

  /* A call with no result ends the job, on every PE. */
  nvshmem_barrier_all();
  if (me == 1) nvshmem_int_p(values, 1, 0), REFUSED(1, "not within this PE's symmetric heap");
  REFUSED(nvshmem_barrier(NVSHMEM_TEAM_WORLD), "rank 1 aborted");
  nvshmem_finalize();

  /* The GPU has been chosen this time, so both stages happen at once. */
  nvshmem_init();
  CHECK(nvshmemx_init_status() == NVSHMEM_STATUS_IS_INITIALIZED);
  REFUSED(!nvshmem_malloc(me == 0 ? 16 : 8), "called heap_allocate(u8 x 16");
  nvshmem_finalize();
  return 0;
}
