/* What libnvshmem_host.so.3 exports. The typed names of nvshmem.h and nvshmemx.h are inline calls of these few.
 *
 * A call that fails prints why, and keeps the text for tutti_shmem_last_error. One whose typed name has no way to say
 * so also aborts the job's communicators, so that no later call succeeds and no peer waits. */
#ifndef TUTTI_SHMEM_HOST_H
#define TUTTI_SHMEM_HOST_H

/* It changes with the layout of what kernels are given. */
enum { TUTTI_SHMEM_ABI = 1, TUTTI_SHMEM_MOST_TEAMS = 128 };
/* When a call of the host is complete: on return, after a quiet, or in the order of a stream. */
enum { TUTTI_SHMEM_NOW, TUTTI_SHMEM_LATER, TUTTI_SHMEM_STREAM };
enum { TUTTI_SHMEM_BARRIER, TUTTI_SHMEM_BROADCAST, TUTTI_SHMEM_FCOLLECT, TUTTI_SHMEM_ALLTOALL };
/* These two lists have the numbers of tutti.cuh. */
enum { TUTTI_SHMEM_FETCH, TUTTI_SHMEM_SET, TUTTI_SHMEM_ADD, TUTTI_SHMEM_AND, TUTTI_SHMEM_OR, TUTTI_SHMEM_XOR, TUTTI_SHMEM_SWAP_IF };
enum { TUTTI_SHMEM_SUM, TUTTI_SHMEM_PROD, TUTTI_SHMEM_MIN, TUTTI_SHMEM_MAX, TUTTI_SHMEM_BAND = 5, TUTTI_SHMEM_BOR, TUTTI_SHMEM_BXOR };

#ifndef __CUDACC_RTC__
#ifdef __cplusplus
extern "C" {
#endif

/* The message of this process's latest failure, or "". It is valid until the calling thread asks again. */
const char* tutti_shmem_last_error(void);
/* Nonzero if the job has failed, as by a kernel's bad argument. */
int tutti_shmem_check(void);
int tutti_shmem_refuse(const char* what);
int tutti_shmem_abort(void);

/* Without an id, the launcher's variables say who this PE is. */
int tutti_shmem_init(int abi, const void* id, int rank, int size);
int tutti_shmem_finalize(void);
int tutti_shmem_status(void);
int tutti_shmem_unique_id(void* id);

void* tutti_shmem_allocate(size_t count, size_t size, size_t alignment);
int tutti_shmem_free(void* object);
void* tutti_shmem_register(void* buffer, size_t bytes);
int tutti_shmem_unregister(void* object);
void* tutti_shmem_peer(const void* object, int pe);

int tutti_shmem_rank(int team);
int tutti_shmem_size(int team);
int tutti_shmem_translate(int team, int rank, int other);
int tutti_shmem_split_strided(int parent, int start, int stride, int size, int* team);
int tutti_shmem_split_2d(int parent, int width, int* row, int* column);
int tutti_shmem_destroy(int team);

/* `size` is an element's, and `how` is 16 times a type's number plus an operator's. */
int tutti_shmem_collective(int when, void* stream, int size, int kind, int team, void* dest, const void* source, size_t count, int root);
int tutti_shmem_reduce(int when, void* stream, int how, int scatters, int team, void* dest, const void* source, size_t count);
int tutti_shmem_copy(int when, void* stream, int size, int gets, void* dest, const void* source, ptrdiff_t dest_stride, ptrdiff_t source_stride, size_t count, int pe);
int tutti_shmem_put_signal(int when, void* stream, int size, void* dest, const void* source, size_t count, uint64_t* flag, uint64_t value, int op, int pe);
int tutti_shmem_signal(int when, void* stream, int size, uint64_t* flag, uint64_t value, int op, int pe);
int tutti_shmem_store(int when, void* stream, int size, void* dest, uint64_t bits, int pe);
uint64_t tutti_shmem_load(int when, void* stream, int size, const void* source, int pe);
uint64_t tutti_shmem_atomic(int when, void* stream, int size, const void* word, int op, uint64_t operand, uint64_t expected, int pe);
int tutti_shmem_quiet(int when, void* stream, int size, int completes);
int tutti_shmem_wait(void* stream, int type, const void* word, int compare, uint64_t value);

int tutti_shmem_launch(void* function, const unsigned grid[3], const unsigned block[3], void** arguments, size_t shared_bytes, void* stream);
int tutti_shmem_resident_blocks(void* function, unsigned threads, size_t shared_bytes, int* blocks);
/* Each piece of device code has a `tutti_shmem_state` to be filled. `locate` gives its address, or null for now. */
int tutti_shmem_enrol(void* (*locate)(void));
int tutti_shmem_withdraw(void* (*locate)(void));
/* Where the job spans hosts, loads all kernels of the module that has this `CUfunction`. */
int tutti_shmem_load_kernels(void* one_of_them);
int tutti_shmem_fill_module(void* module, int is_library);

#ifdef __cplusplus
}
#endif
#endif
#endif
