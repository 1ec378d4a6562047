/* Tutti's C API: collectives, sends and receives, on host and GPU memory. docs/c.md introduces it.
 *
 * Every function that can fail returns a tutti_result, and leaves the details with its thread: see tutti_error_message.
 * Counts are in elements. Calls on host memory need no GPU driver. */
#ifndef TUTTI_H
#define TUTTI_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  TUTTI_SUCCESS,
  TUTTI_INVALID_ARGUMENT,
  TUTTI_INVALID_USAGE, /* a deadlock too */
  TUTTI_UNAVAILABLE,   /* no driver, or no NVRTC */
  TUTTI_MISMATCH,      /* ranks disagree about a call */
  TUTTI_RANK_DIED,
  TUTTI_RANK_LEFT,
  TUTTI_TIMEOUT,
  TUTTI_ABORTED,
  TUTTI_SYSTEM_ERROR,
  TUTTI_CUDA_ERROR,
  TUTTI_LEFT_OUT, /* the others have shrunk without this rank */
  TUTTI_NO_QUORUM,
  TUTTI_OUT_OF_MEMORY,
  TUTTI_INTERNAL_ERROR
} tutti_result;

/* These tell of this thread's latest error. What they point to lasts until its next. */
const char *tutti_error_message(void);
/* The ranks at fault, ascending. It returns how many there are; `ranks` may be NULL. */
int tutti_error_ranks(const int **ranks);
/* The number of the call that failed, or -1. */
long long tutti_error_call(void);
/* Whether the communicator has failed, so that only tutti_comm_shrink and tutti_comm_destroy are of use. */
int tutti_error_is_fatal(void);

const char *tutti_version(void);

/* Communicators. A `timeout` is in seconds, and 0 stands for the default. */

typedef struct tutti_comm tutti_comm;
typedef struct {
  char bytes[128];
} tutti_unique_id;

#define TUTTI_NO_COLOR (-1)

/* Joins the job that `tutti run`, torchrun, mpirun or srun has started this process in. */
tutti_result tutti_comm_from_env(double timeout, tutti_comm **comm);
/* Makes the id of a new job, which every rank passes to tutti_comm_join. */
tutti_result tutti_get_unique_id(tutti_unique_id *id);
tutti_result tutti_comm_join(const tutti_unique_id *id, int rank, int size, double timeout, tutti_comm **comm);
/* Makes all `size` ranks of a job in this process, to hand to threads. */
tutti_result tutti_comm_local(int size, double timeout, tutti_comm **comms);
/* Ranks of one color get a communicator, ordered by `key`. With TUTTI_NO_COLOR, `*made` is NULL. */
tutti_result tutti_comm_split(tutti_comm *comm, int color, int key, tutti_comm **made);
tutti_result tutti_comm_duplicate(tutti_comm *comm, tutti_comm **made);
/* Makes a communicator of the ranks that are left, but for the `count` that are listed. Every rank that lives calls it. */
tutti_result tutti_comm_shrink(tutti_comm *comm, const int *without, int count, tutti_comm **made);
/* Waits for the rank's calls, drops its receives that no message has matched, and leaves. NULL is ignored. */
void tutti_comm_destroy(tutti_comm *comm);

/* These three give -1 if there is no answer. */
int tutti_comm_rank(const tutti_comm *comm);
int tutti_comm_size(const tutti_comm *comm);
/* What a rank was in the communicator that this one was split or shrunk from. */
int tutti_comm_parent_rank(const tutti_comm *comm, int rank);

/* Gives the rank a GPU. All ranks call it together; otherwise the first call on a stream does. */
tutti_result tutti_comm_attach(tutti_comm *comm, int device);
/* Changes how long this rank waits for a peer, in calls that are under way too. 0 restores what it was made with. */
tutti_result tutti_comm_set_timeout(tutti_comm *comm, double timeout);
/* Returns the communicator's error, if it has failed. Check after waiting for a stream. */
tutti_result tutti_comm_check(tutti_comm *comm);
/* Waits for the rank's GPU calls outside graphs, and then checks. */
tutti_result tutti_comm_synchronize(tutti_comm *comm);
/* Fails the communicator on all ranks. It needs no peer, and any thread may call it. */
tutti_result tutti_comm_abort(tutti_comm *comm);

/* GPU memory on which large calls go direct between processes, in all communicators. See docs/gpu.md. */

tutti_result tutti_mem_alloc(int device, size_t bytes, void **start);
/* No call or kernel may be using it. */
tutti_result tutti_mem_free(void *start);
/* For an allocator's own segments, which are whole allocations. Deregister any part before it is freed or unmapped. */
tutti_result tutti_segment_register(int device, void *start, size_t bytes);
tutti_result tutti_segment_deregister(int device, void *start, size_t bytes);

/* Types and operators. A struct travels as TUTTI_UINT8. */

typedef enum {
  TUTTI_INT8,
  TUTTI_UINT8,
  TUTTI_INT16,
  TUTTI_UINT16,
  TUTTI_INT32,
  TUTTI_UINT32,
  TUTTI_INT64,
  TUTTI_UINT64,
  TUTTI_FLOAT16,
  TUTTI_BFLOAT16,
  TUTTI_FLOAT32,
  TUTTI_FLOAT64,
  TUTTI_FLOAT8_E4M3,
  TUTTI_FLOAT8_E5M2,
  TUTTI_BOOL,
  TUTTI_FLOAT8_E4M3_FNUZ,
  TUTTI_FLOAT8_E5M2_FNUZ
} tutti_type;

typedef struct tutti_operator *tutti_op;

#define TUTTI_SUM ((tutti_op)1)
#define TUTTI_PRODUCT ((tutti_op)2)
#define TUTTI_MIN ((tutti_op)3)
#define TUTTI_MAX ((tutti_op)4)
#define TUTTI_AVERAGE ((tutti_op)5)
#define TUTTI_AND ((tutti_op)6)
#define TUTTI_OR ((tutti_op)7)
#define TUTTI_XOR ((tutti_op)8)

/* Sets result[i] to left[i] combined with right[i]. The result may be either operand, and any thread may call it. */
typedef void (*tutti_combine)(const void *left, const void *right, void *result, size_t count, void *context);

/* An operator of your own need only be associative. Its elements have 1 to 256 bytes, and all ranks give it one name.
 * A call with it counts in those elements, and ignores its type. This one is for the host. */
tutti_result tutti_op_create(const char *name, size_t element_bytes, tutti_combine combine, void *context, tutti_op *op);
/* This one is for an attached rank's GPU. The source defines `Element` and `__device__ Element combine(Element, Element)`. */
tutti_result tutti_op_create_cuda(tutti_comm *comm, const char *name, size_t element_bytes, size_t alignment,
                                  const char *source, tutti_op *op);
/* The sum of each rank's input times that rank's scalar, which lies beside the input and is read when a call runs. */
tutti_result tutti_op_create_premultiplied(const void *scalar, tutti_op *op);
/* Calls that are under way keep it. A built-in one, or NULL, is ignored. */
void tutti_op_destroy(tutti_op op);

/* Calls. Each ends with the same two arguments.
 *
 * `stream` is TUTTI_HOST for host memory, or a cudaStream_t for GPU memory.
 * With no `request`, a host call blocks, and a GPU call is enqueued and can be captured in a graph.
 * With one, the call returns at once. Its buffers are then Tutti's until the request has been waited for. */

typedef void *tutti_stream;
#define TUTTI_HOST ((tutti_stream)-1)

typedef struct tutti_request tutti_request;

/* A collective is in place if its pointers are equal, or if one buffer is this rank's shard of the other. A buffer that
 * only the root has may be NULL elsewhere. `count` is that of one rank's shard. */
tutti_result tutti_barrier(tutti_comm *comm, tutti_stream stream, tutti_request **request);
tutti_result tutti_broadcast(tutti_comm *comm, const void *input, void *output, size_t count, tutti_type type, int root,
                             tutti_stream stream, tutti_request **request);
tutti_result tutti_all_reduce(tutti_comm *comm, const void *input, void *output, size_t count, tutti_type type,
                              tutti_op op, tutti_stream stream, tutti_request **request);
tutti_result tutti_reduce(tutti_comm *comm, const void *input, void *output, size_t count, tutti_type type, tutti_op op,
                          int root, tutti_stream stream, tutti_request **request);
tutti_result tutti_reduce_scatter(tutti_comm *comm, const void *input, void *output, size_t count, tutti_type type,
                                  tutti_op op, tutti_stream stream, tutti_request **request);
tutti_result tutti_scan(tutti_comm *comm, const void *input, void *output, size_t count, tutti_type type, tutti_op op,
                        tutti_stream stream, tutti_request **request);
/* The output of rank 0 is left as it is. */
tutti_result tutti_exclusive_scan(tutti_comm *comm, const void *input, void *output, size_t count, tutti_type type,
                                  tutti_op op, tutti_stream stream, tutti_request **request);
tutti_result tutti_all_gather(tutti_comm *comm, const void *input, void *output, size_t count, tutti_type type,
                              tutti_stream stream, tutti_request **request);
tutti_result tutti_gather(tutti_comm *comm, const void *input, void *output, size_t count, tutti_type type, int root,
                          tutti_stream stream, tutti_request **request);
tutti_result tutti_scatter(tutti_comm *comm, const void *input, void *output, size_t count, tutti_type type, int root,
                           tutti_stream stream, tutti_request **request);
tutti_result tutti_all_to_all(tutti_comm *comm, const void *input, void *output, size_t count, tutti_type type,
                              tutti_stream stream, tutti_request **request);

/* These take a count and an offset for each rank. Without offsets, the shards lie end to end. The lists are read at
 * once, and those of a gather or a scatter only at the root. */
tutti_result tutti_all_gather_v(tutti_comm *comm, const void *input, void *output, const size_t *counts,
                                const size_t *offsets, tutti_type type, tutti_stream stream, tutti_request **request);
tutti_result tutti_gather_v(tutti_comm *comm, const void *input, size_t count, void *output, const size_t *counts,
                            const size_t *offsets, tutti_type type, int root, tutti_stream stream,
                            tutti_request **request);
tutti_result tutti_scatter_v(tutti_comm *comm, const void *input, const size_t *counts, const size_t *offsets,
                             void *output, size_t count, tutti_type type, int root, tutti_stream stream,
                             tutti_request **request);
tutti_result tutti_all_to_all_v(tutti_comm *comm, const void *input, const size_t *send_counts,
                                const size_t *send_offsets, void *output, const size_t *receive_counts,
                                const size_t *receive_offsets, tutti_type type, tutti_stream stream,
                                tutti_request **request);
tutti_result tutti_reduce_scatter_v(tutti_comm *comm, const void *input, void *output, const size_t *counts,
                                    tutti_type type, tutti_op op, tutti_stream stream, tutti_request **request);

/* Sends and receives. On a stream they are matched in order, so the tag must be 0 and the source a rank. */

#define TUTTI_ANY_SOURCE (-1)
#define TUTTI_ANY_TAG (-1)

typedef struct {
  int source, tag;
  size_t count;
  tutti_type type;
} tutti_status;

/* It completes without its receive, as long as at most 64 KiB wait to be received. */
tutti_result tutti_send(tutti_comm *comm, const void *input, size_t count, tutti_type type, int to, int tag,
                        tutti_stream stream, tutti_request **request);
/* It completes only once its receive has begun. */
tutti_result tutti_send_synchronous(tutti_comm *comm, const void *input, size_t count, tutti_type type, int to, int tag,
                                    tutti_stream stream, tutti_request **request);
/* The message must have this count and type. A `status` may always be NULL. Only a blocking host call fills this one. */
tutti_result tutti_receive(tutti_comm *comm, void *output, size_t count, tutti_type type, int source, int tag,
                           tutti_status *status, tutti_stream stream, tutti_request **request);
/* The message may be shorter. It is for host memory. */
tutti_result tutti_receive_up_to(tutti_comm *comm, void *output, size_t count, tutti_type type, int source, int tag,
                                 tutti_status *status, tutti_request **request);
/* A send and a receive with the tag 0, which progress together. */
tutti_result tutti_send_receive(tutti_comm *comm, const void *input, size_t send_count, int to, void *output,
                                size_t receive_count, int source, tutti_type type, tutti_stream stream,
                                tutti_request **request);

typedef struct {
  void *buffer;
  size_t count;
  tutti_type type;
  int peer, tag;
} tutti_transfer;

/* Any number of sends and receives, which progress together. */
tutti_result tutti_exchange(tutti_comm *comm, const tutti_transfer *sends, int send_count,
                            const tutti_transfer *receives, int receive_count, tutti_stream stream,
                            tutti_request **request);

/* Waits for a host message that a receive would take, and leaves it for that. */
tutti_result tutti_probe(tutti_comm *comm, int source, int tag, tutti_status *status);
tutti_result tutti_try_probe(tutti_comm *comm, int source, int tag, int *found, tutti_status *status);

/* Requests. One that is found to be over is freed and set to NULL, and the function returns its call's result. One that
 * is NULL counts as over. Only one thread at a time may use a request. */

tutti_result tutti_test(tutti_request **request, int *is_over, tutti_status *status);
tutti_result tutti_wait(tutti_request **request, tutti_status *status);
/* `*index` is -1 if all are NULL. */
tutti_result tutti_wait_any(tutti_request **requests, int count, int *index, tutti_status *status);
/* It returns the first error. */
tutti_result tutti_wait_all(tutti_request **requests, int count, tutti_status *statuses);
/* Takes back a host receive that no message has matched, and frees it. Any other request must still be waited for. */
tutti_result tutti_cancel(tutti_request **request, int *is_cancelled);

/* The calls for serving. docs/serving.md says what they compute. Rows lie end to end, and are of TUTTI_FLOAT16,
 * TUTTI_BFLOAT16 or TUTTI_FLOAT32. Start each struct as zeros: a NULL pointer leaves that part out.
 *
 * All ranks create a handle together, for host memory or for an attached rank's GPU. Destroying one waits for nobody. */

typedef struct tutti_norm tutti_norm;

/* One scale, which is read; or one for each row, or for each 128 values of a row, which are written. */
typedef enum { TUTTI_SCALE_STATIC, TUTTI_SCALE_ROW, TUTTI_SCALE_GROUP } tutti_scaling;

/* `output` may be `input`, and `new_residual` may be `input` or `residual`. */
typedef struct {
  size_t tokens;
  const void *input;
  void *output;
  const void *residual;
  void *new_residual;
  const void *bias, *weight; /* one row each */
  float epsilon, weight_offset;
  void *quantized; /* the output again, as e4m3 */
  float *scales;
  tutti_scaling scaling;
} tutti_norm_args;

tutti_result tutti_norm_create(tutti_comm *comm, size_t width, tutti_type type, int on_gpu, tutti_norm **norm);
void tutti_norm_destroy(tutti_norm *norm);
tutti_result tutti_all_reduce_norm(tutti_comm *comm, tutti_norm *norm, const tutti_norm_args *args, tutti_stream stream);

typedef struct tutti_experts tutti_experts;

typedef struct {
  size_t experts, top_k, width, max_tokens;
  size_t max_rows, alignment, max_payload_bytes; /* 0 stands for the default */
  tutti_type type;
} tutti_experts_config;

/* A whole call; or the half that reads the inputs and waits for nobody; or the half that waits and writes the outputs. */
typedef enum { TUTTI_BOTH_HALVES, TUTTI_SEND_HALF, TUTTI_RECEIVE_HALF } tutti_phase;

/* Outputs for each row have room for tutti_experts_max_rows. Both halves need `quantizes`, and each payload's `bytes`. */
typedef struct {
  size_t tokens;
  const void *input;
  const int *ids; /* top_k for each token; -1 is none */
  int quantizes;
  struct {
    size_t bytes; /* for each token */
    const void *input;
    void *output;
  } payloads[4];
  void *rows;
  float *scales;
  int *counts, *offsets, *origins; /* one for each of the rank's experts, one more than that, and one for each row */
} tutti_dispatch_args;

typedef struct {
  const void *rows;
  const int *offsets, *origins;
  size_t tokens; /* this and the rest are for the half that receives */
  const int *ids;
  const float *weights;
  void *output;
} tutti_combine_args;

tutti_result tutti_experts_create(tutti_comm *comm, const tutti_experts_config *config, int on_gpu,
                                  tutti_experts **experts);
void tutti_experts_destroy(tutti_experts *experts);
size_t tutti_experts_max_rows(const tutti_experts *experts);
tutti_result tutti_experts_dispatch(tutti_comm *comm, tutti_experts *experts, const tutti_dispatch_args *args,
                                    tutti_phase phase, tutti_stream stream);
tutti_result tutti_experts_combine(tutti_comm *comm, tutti_experts *experts, const tutti_combine_args *args,
                                   tutti_phase phase, tutti_stream stream);

#ifdef __cplusplus
}
#endif

#endif
