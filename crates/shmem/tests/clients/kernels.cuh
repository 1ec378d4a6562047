// The kernel of calls.c and runtime.cu. `words` is zeroed, and words[0] counts the checks that hold.
#include "nvshmem.h"

#define CHECK(holds) (Block::rank() == 0 && (holds) ? void(++words[0]) : void())

extern "C" __global__ void in_kernel(uint64_t* words, nvshmem_team_t reversed) {
  using tutti::Block;
  int me = nvshmem_my_pe(), pes = nvshmem_n_pes(), next = (me + 1) % pes, previous = (me + pes - 1) % pes;
  uint64_t* flags = words + 1;
  int *source = reinterpret_cast<int*>(words + 16), *dest = source + 1024;
  for (int at = Block::rank(); at < 1024; at += Block::size()) source[at] = 1000 * me + at;

  int status = nvshmemx_int_sum_reducescatter_block(NVSHMEM_TEAM_WORLD, dest, source, 100);
  CHECK(!status && dest[99] == 1000 * pes * (pes - 1) / 2 + pes * (100 * me + 99));
  status = nvshmemx_int_fcollect_block(reversed, dest, source, 3);
  CHECK(!status && dest[2] == 1000 * (pes - 1) + 2 && dest[3 * pes - 1] == 2);
  if (Block::rank() < 32) status = nvshmemx_broadcastmem_warp(reversed, dest, source, 8, 0);
  CHECK(!status && dest[1] == 1000 * (pes - 1) + 1);
  auto pe_of = [](nvshmem_team_t team, int rank) { return nvshmem_team_translate_pe(team, rank, NVSHMEM_TEAM_WORLD); };
  int on_node = nvshmem_team_my_pe(NVSHMEMX_TEAM_NODE), last = nvshmem_team_n_pes(NVSHMEMX_TEAM_NODE) - 1, sum = 0;
  CHECK(!nvshmem_int_alltoall(NVSHMEMX_TEAM_NODE, dest, source, 2) && dest[2 * last + 1] == 1000 * pe_of(NVSHMEMX_TEAM_NODE, last) + 2 * on_node + 1);
  for (int rank = 0; rank < nvshmem_team_n_pes(NVSHMEMX_TEAM_SAME_MYPE_NODE); ++rank) sum += 1000 * pe_of(NVSHMEMX_TEAM_SAME_MYPE_NODE, rank) + 1;
  CHECK(!nvshmem_int_sum_reduce(NVSHMEMX_TEAM_SAME_MYPE_NODE, dest, source, 2) && sum && dest[1] == sum);
  CHECK(nvshmem_team_my_pe(reversed) == pes - 1 - me && nvshmem_team_translate_pe(reversed, 0, NVSHMEM_TEAM_WORLD) == pes - 1);
  CHECK(nvshmem_team_n_pes(NVSHMEM_TEAM_INVALID) == -1 && nvshmem_team_translate_pe(NVSHMEM_TEAM_WORLD, 0, 77) == -1);
  nvshmemx_barrier_all_block();

  nvshmemx_int_iput_block(dest + 100, source, 2, 3, 50, next);
  nvshmemx_int_put_signal_nbi_block(dest, source, 100, flags + 2, 5, NVSHMEM_SIGNAL_ADD, next);
  const int skipped[4] = {1, 0, 0, 0};
  size_t indices[4];
  CHECK(nvshmem_uint64_wait_until_any(flags, 4, skipped, NVSHMEM_CMP_NE, 0) == 2 && nvshmem_signal_fetch(flags + 2) == 5);
  CHECK(dest[99] == 1000 * previous + 99 && dest[198] == 1000 * previous + 147);
  CHECK(nvshmem_uint64_test_some(flags, 4, indices, skipped, NVSHMEM_CMP_EQ, 0) == 2 && indices[0] == 1 && indices[1] == 3);
  uint64_t values[4] = {9, 0, 5, 0};
  CHECK(nvshmem_uint64_test_all_vector(flags, 4, skipped, NVSHMEM_CMP_EQ, values) && !nvshmem_uint64_test_all(flags, 4, nullptr, NVSHMEM_CMP_EQ, 0));
  CHECK(nvshmem_uint64_wait_until_any(flags, 1, skipped, NVSHMEM_CMP_EQ, 7) == ~size_t(0));
  int* theirs = static_cast<int*>(nvshmem_ptr(source, next));
  bool is_near = nvshmem_team_translate_pe(NVSHMEM_TEAM_WORLD, next, NVSHMEMX_TEAM_NODE) >= 0;
  CHECK(nvshmem_int_g(source + 7, next) == 1000 * next + 7 && (is_near ? theirs[8] == 1000 * next + 8 : !theirs));
  float* real = reinterpret_cast<float*>(words + 8);
  CHECK((nvshmem_float_p(real, 1.5f, next), nvshmem_float_atomic_swap(real, 2.5f, next) == 1.5f));
  CHECK(nvshmem_uint64_atomic_fetch_inc(words + 9, next) == 0 && nvshmem_uint64_atomic_compare_swap(words + 9, 1, 4, next) == 1);

  double* pairs = reinterpret_cast<double*>(words + 10);
  if (Block::rank() == 0) pairs[0] = me > 0, pairs[1] = me;
  status = tutti::shmem::Locating::reduce<Block>(NVSHMEM_TEAM_WORLD, pairs + 2, pairs, 1);
  CHECK(!status && pairs[2] == 1 && pairs[3] == 1);
}
