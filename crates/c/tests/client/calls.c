/* Makes every call of tutti.h on host memory, as one of three processes, the last of which dies near the end. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

#define CHECK(holds) \
  if (!(holds)) fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #holds, tutti_error_message()), exit(1)
#define OK(call) CHECK((call) == TUTTI_SUCCESS)
#define SAME(found, ...) CHECK(!memcmp(found, (int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__})))
#define NOW TUTTI_HOST, NULL
#define I32 TUTTI_INT32

static tutti_comm *comm;
static int me;

/* Joining digits is associative, and does not commute. */
typedef struct {
  int32_t value, scale;
} digits;

static void join(const void *left, const void *right, void *result, size_t count, void *calls) {
  for (size_t i = 0; i < count; i++) {
    digits a = ((const digits *)left)[i], b = ((const digits *)right)[i];
    ((digits *)result)[i] = (digits){a.value * b.scale + b.value, a.scale * b.scale};
  }
  ++*(int *)calls;
}

static void collectives(void) {
  int32_t in[3] = {me + 1, 10 * (me + 1), 100 * (me + 1)}, out[6];
  const tutti_op ops[] = {TUTTI_SUM, TUTTI_PRODUCT, TUTTI_MIN, TUTTI_MAX, TUTTI_AVERAGE, TUTTI_AND, TUTTI_OR, TUTTI_XOR};
  const int32_t results[] = {60, 6000, 10, 30, 20, 0, 30, 0};
  for (int i = 0; i < 8; i++) {
    OK(tutti_all_reduce(comm, &in[1], out, 1, I32, ops[i], NOW));
    SAME(out, results[i]);
  }
  OK(tutti_reduce(comm, in, me == 1 ? out : NULL, 2, I32, TUTTI_SUM, 1, NOW));
  if (me == 1) SAME(out, 6, 60);
  OK(tutti_reduce_scatter(comm, in, out, 1, I32, TUTTI_MAX, NOW));
  SAME(out, me == 0 ? 3 : me == 1 ? 30 : 300);
  OK(tutti_scan(comm, in, out, 1, I32, TUTTI_SUM, NOW));
  SAME(out, (me + 1) * (me + 2) / 2);
  out[0] = -1;
  OK(tutti_exclusive_scan(comm, in, out, 1, I32, TUTTI_SUM, NOW));
  SAME(out, me ? me * (me + 1) / 2 : -1);
  OK(tutti_broadcast(comm, in, out, 3, I32, 2, NOW));
  SAME(out, 3, 30, 300);
  OK(tutti_all_gather(comm, in, out, 2, I32, NOW));
  SAME(out, 1, 10, 2, 20, 3, 30);
  OK(tutti_gather(comm, &in[2], out, 1, I32, 0, NOW));
  if (me == 0) SAME(out, 100, 200, 300);
  OK(tutti_scatter(comm, in, out, 1, I32, 0, NOW));
  SAME(out, me == 0 ? 1 : me == 1 ? 10 : 100);
  OK(tutti_all_to_all(comm, in, out, 1, I32, NOW));
  if (me == 1) SAME(out, 10, 20, 30);

  const size_t counts[] = {2, 0, 1}, reversed[] = {1, 1, 0}, ones[] = {1, 1, 1}, back[] = {2, 1, 0};
  OK(tutti_all_gather_v(comm, in, out, counts, reversed, I32, NOW));
  SAME(out, 3, 1, 10);
  OK(tutti_gather_v(comm, in, counts[me], out, me == 2 ? counts : NULL, NULL, I32, 2, NOW));
  if (me == 2) SAME(out, 1, 10, 3);
  OK(tutti_scatter_v(comm, in, counts, reversed, out, counts[me], I32, 1, NOW));
  if (me == 0) SAME(out, 20, 200);
  OK(tutti_all_to_all_v(comm, in, ones, NULL, out, ones, back, I32, NOW));
  if (me == 2) SAME(out, 300, 200, 100);
  OK(tutti_reduce_scatter_v(comm, in, out, counts, I32, TUTTI_SUM, NOW));
  if (me == 2) SAME(out, 600);

  tutti_op op;
  int calls = 0, all_calls = 0;
  digits own = {me + 1, 10};
  OK(tutti_op_create("join", sizeof own, join, &calls, &op));
  OK(tutti_all_reduce(comm, &own, &own, 1, TUTTI_UINT8, op, NOW));
  OK(tutti_all_reduce(comm, &calls, &all_calls, 1, I32, TUTTI_SUM, NOW));
  CHECK(own.value == 123 && all_calls >= 2);
  tutti_op_destroy(op);
  double scalar = me, half = 0.5;
  OK(tutti_op_create_premultiplied(&scalar, &op));
  OK(tutti_all_reduce(comm, &half, &half, 1, TUTTI_FLOAT64, op, NOW));
  CHECK(half == 1.5);
  tutti_op_destroy(op);
}

static void transfers(void) {
  const int next = (me + 1) % 3, previous = (me + 2) % 3;
  int32_t in[2] = {me, 7}, out[4] = {-1, -1, -1, -1};
  tutti_status status, statuses[3];
  int flag;
  OK(tutti_send(comm, in, 2, I32, next, 5, NOW));
  OK(tutti_send(comm, in, 1, I32, next, 6, NOW));
  OK(tutti_probe(comm, TUTTI_ANY_SOURCE, 6, &status));
  CHECK(status.source == previous && status.count == 1 && status.type == I32);
  OK(tutti_receive(comm, out, 1, I32, previous, 6, NULL, NOW));
  OK(tutti_try_probe(comm, previous, 6, &flag, NULL));
  CHECK(!flag);
  OK(tutti_receive_up_to(comm, &out[1], 3, I32, previous, TUTTI_ANY_TAG, &status, NULL));
  CHECK(status.tag == 5 && status.count == 2);
  SAME(out, previous, previous, 7, -1);
  OK(tutti_send_receive(comm, in, 1, previous, out, 1, next, I32, NOW));
  SAME(out, next);
  tutti_transfer sends[] = {{in, 1, I32, next, 1}, {in, 2, I32, previous, 2}};
  tutti_transfer receives[] = {{out, 2, I32, next, 2}, {&out[2], 1, I32, previous, 1}};
  OK(tutti_exchange(comm, sends, 2, receives, 2, NOW));
  SAME(out, next, 7, previous);

  tutti_request *requests[3] = {NULL};
  OK(tutti_receive(comm, &out[3], 1, I32, TUTTI_ANY_SOURCE, 9, NULL, TUTTI_HOST, &requests[0]));
  OK(tutti_test(&requests[0], &flag, NULL));
  CHECK(!flag && requests[0]);
  OK(tutti_barrier(comm, TUTTI_HOST, &requests[2]));
  OK(tutti_wait_any(requests, 3, &flag, NULL));
  CHECK(flag == 2 && !requests[2]);
  OK(tutti_cancel(&requests[0], &flag));
  CHECK(flag && !requests[0]);
  OK(tutti_send_synchronous(comm, in, 2, I32, next, 3, TUTTI_HOST, &requests[0]));
  OK(tutti_receive_up_to(comm, out, 4, I32, TUTTI_ANY_SOURCE, 3, NULL, &requests[2]));
  OK(tutti_wait_all(requests, 3, statuses));
  CHECK(statuses[2].source == previous && statuses[2].count == 2 && out[3] == -1);
  OK(tutti_wait(&requests[0], NULL));
}

static void mistakes(void) {
  tutti_request *request;
  tutti_op op;
  CHECK(tutti_barrier(NULL, NOW) == TUTTI_INVALID_ARGUMENT && strstr(tutti_error_message(), "`comm` is a null"));
  CHECK(tutti_all_reduce(comm, &me, &me, 1, I32, NULL, NOW) == TUTTI_INVALID_ARGUMENT);
  CHECK(tutti_send(comm, &me, 1, (tutti_type)17, 0, 0, NOW) == TUTTI_INVALID_ARGUMENT);
  CHECK(tutti_send(comm, &me, 1, I32, 3, 0, TUTTI_HOST, &request) == TUTTI_INVALID_ARGUMENT && !request);
  CHECK(tutti_op_create("large", 257, join, NULL, &op) == TUTTI_INVALID_ARGUMENT);
  CHECK(tutti_op_create_cuda(comm, "early", 4, 4, "", &op) == TUTTI_INVALID_USAGE);
  CHECK(tutti_comm_attach(comm, 0) != TUTTI_SUCCESS && !tutti_error_is_fatal());
  OK(tutti_comm_synchronize(comm));

  tutti_comm *other;
  const int *ranks;
  OK(tutti_comm_duplicate(comm, &other));
  CHECK(tutti_all_reduce(other, &me, &(int){0}, 1, I32, me == 1 ? TUTTI_MAX : TUTTI_MIN, NOW) == TUTTI_MISMATCH);
  CHECK(tutti_error_ranks(&ranks) == 1 && ranks[0] == 1 && tutti_error_is_fatal());
  tutti_comm_destroy(other);
}

static void membership(void) {
  tutti_comm *other, *local[2];
  tutti_unique_id id;
  OK(tutti_comm_split(comm, me ? 4 : TUTTI_NO_COLOR, -me, &other));
  CHECK(tutti_comm_rank(other) == (me ? 2 - me : -1));
  tutti_comm_destroy(other);
  OK(tutti_comm_local(2, 0, local));
  OK(tutti_comm_abort(local[1]));
  CHECK(tutti_comm_check(local[0]) == TUTTI_ABORTED);
  tutti_comm_destroy(local[0]), tutti_comm_destroy(local[1]);
  OK(tutti_get_unique_id(&id));
  OK(tutti_broadcast(comm, &id, &id, sizeof id, TUTTI_UINT8, 0, NOW));
  OK(tutti_comm_join(&id, 2 - me, 3, 60, &other));

  /* What a rank has sent arrives, though it ends without a word. */
  int last = 0;
  if (me == 2) {
    OK(tutti_send(comm, &me, 1, I32, 0, 0, NOW));
    _Exit(0);
  }
  CHECK(tutti_barrier(other, NOW) == TUTTI_RANK_DIED && strstr(tutti_error_message(), "rank 0 died"));
  if (me == 0) OK(tutti_receive(comm, &last, 1, I32, 2, 0, NULL, NOW));
  CHECK(last == (me ? 0 : 2));
  tutti_comm *survivors;
  OK(tutti_comm_shrink(other, NULL, 0, &survivors));
  CHECK(tutti_comm_size(survivors) == 2 && tutti_comm_parent_rank(survivors, 0) == 1);
  OK(tutti_barrier(survivors, NOW));
  tutti_comm_destroy(survivors), tutti_comm_destroy(other);
}

static void fused_norm(void) {
  tutti_norm *norm;
  CHECK(tutti_norm_create(comm, 2, I32, 0, &norm) == TUTTI_INVALID_ARGUMENT && !norm);
  OK(tutti_norm_create(comm, 2, TUTTI_FLOAT32, 0, &norm));
  float row[2] = {me, -me}, bias[2] = {2, 0}, residual[2] = {3, -5}, weight[2] = {6, 2.5f}, sums[2], output[2], scale;
  unsigned char narrow[2];
  const tutti_norm_args args = {.tokens = 1, .input = row, .output = output, .residual = residual, .new_residual = sums,
                                .bias = bias, .weight = weight, .epsilon = 1e-9f, .weight_offset = 1,
                                .quantized = narrow, .scales = &scale, .scaling = TUTTI_SCALE_ROW};
  OK(tutti_all_reduce_norm(comm, norm, &args, TUTTI_HOST));
  CHECK(sums[0] == 8 && sums[1] == -8 && output[0] == 7 && output[1] == -3.5f);
  /* Those are 448 and -224. */
  CHECK(scale == 1.0f / 64 && narrow[0] == 0x7e && narrow[1] == 0xf6);
  tutti_norm_destroy(norm);
}

/* A token chooses the next rank's expert, and then its own. */
static void dispatch_and_combine(void) {
  tutti_experts *experts;
  const tutti_experts_config config = {.experts = 3, .top_k = 2, .width = 1, .max_tokens = 1, .max_rows = 4, .alignment = 3,
                                       .type = TUTTI_FLOAT32};
  OK(tutti_experts_create(comm, &config, 0, &experts));
  CHECK(tutti_experts_max_rows(experts) == 4);
  const int ids[2] = {(me + 1) % 3, me}, tag = 70 + me;
  float token = me + 1, weights[2] = {10, 100}, rows[4], output;
  int tags[4], counts[1], offsets[2], origins[4];
  const tutti_dispatch_args dispatch = {.tokens = 1, .input = &token, .ids = ids, .payloads = {{sizeof tag, &tag, tags}},
                                        .rows = rows, .counts = counts, .offsets = offsets, .origins = origins};
  OK(tutti_experts_dispatch(comm, experts, &dispatch, TUTTI_SEND_HALF, TUTTI_HOST));
  OK(tutti_experts_dispatch(comm, experts, &dispatch, TUTTI_RECEIVE_HALF, TUTTI_HOST));
  CHECK(counts[0] == 2 && offsets[0] == 0 && offsets[1] == 3);
  if (me == 2) SAME(origins, 2, 5, -1, -1);
  if (me == 0) SAME(tags, 70, 72, 0);
  rows[0] *= me + 1, rows[1] *= me + 1;
  const tutti_combine_args combine = {rows, offsets, origins, 1, ids, weights, &output};
  OK(tutti_experts_combine(comm, experts, &combine, TUTTI_BOTH_HALVES, TUTTI_HOST));
  CHECK(output == token * (10 * (ids[0] + 1) + 100 * (me + 1)));
  tutti_experts_destroy(experts);
}

int main(void) {
  OK(tutti_comm_from_env(60, &comm));
  CHECK(tutti_comm_size(comm) == 3 && *tutti_version());
  me = tutti_comm_rank(comm);
  collectives(), transfers(), mistakes(), fused_norm(), dispatch_and_combine(), membership();
  tutti_comm_destroy(comm);
}
