/* Heat spreads along a rod, of which each rank holds a piece.
 *
 *   cc heat.c $(pkg-config --cflags --libs tutti) -o heat && tutti run -n 4 -- ./heat
 */
#include <stdio.h>
#include <stdlib.h>
#include <tutti.h>

enum { CELLS = 1000, STEPS = 500 };

static void check(tutti_result result) {
  if (result == TUTTI_SUCCESS) return;
  fprintf(stderr, "%s\n", tutti_error_message());
  exit(1);
}

static double smoothed(const double *cell) { return (cell[-1] + 2 * cell[0] + cell[1]) / 4; }

int main(void) {
  tutti_comm *comm;
  check(tutti_comm_from_env(0, &comm));
  const int rank = tutti_comm_rank(comm), size = tutti_comm_size(comm);
  const int left = (rank + size - 1) % size, right = (rank + 1) % size;

  /* The rod is a ring. Cells 0 and CELLS + 1 are copies of the neighbours' nearest. */
  static double cells[2][CELLS + 2];
  cells[0][1] = rank == 0 ? 1024 : 0;
  for (int step = 0; step < STEPS; step++) {
    double *now = cells[step % 2], *next = cells[1 - step % 2];
    tutti_request *halo[4];
    check(tutti_receive(comm, &now[0], 1, TUTTI_FLOAT64, left, 0, NULL, TUTTI_HOST, &halo[0]));
    check(tutti_receive(comm, &now[CELLS + 1], 1, TUTTI_FLOAT64, right, 1, NULL, TUTTI_HOST, &halo[1]));
    check(tutti_send(comm, &now[CELLS], 1, TUTTI_FLOAT64, right, 0, TUTTI_HOST, &halo[2]));
    check(tutti_send(comm, &now[1], 1, TUTTI_FLOAT64, left, 1, TUTTI_HOST, &halo[3]));
    for (int at = 2; at < CELLS; at++) next[at] = smoothed(&now[at]);
    check(tutti_wait_all(halo, 4, NULL));
    next[1] = smoothed(&now[1]), next[CELLS] = smoothed(&now[CELLS]);
  }

  double heat = 0;
  for (int at = 1; at <= CELLS; at++) heat += cells[STEPS % 2][at];
  check(tutti_all_reduce(comm, &heat, &heat, 1, TUTTI_FLOAT64, TUTTI_SUM, TUTTI_HOST, NULL));
  if (rank == 0) printf("the rod still has %.3f of heat\n", heat);
  tutti_comm_destroy(comm);
}
