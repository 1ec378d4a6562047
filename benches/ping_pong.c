/* Times a ping-pong between two ranks and checks its data, on MPI or with -DTUTTI on Tutti's C API.
 *
 *   ./ping_pong BYTES...
 *
 * Prints CSV: op,ranks,bytes,time_us. The time is half a round trip: the median over batches. Each rank sends back what
 * it has received, so no message lies in its receiver's cache already. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static int rank;

#ifdef TUTTI
#include <tutti.h>
static tutti_comm *comm;
static void check(tutti_result result) {
    if (result) fprintf(stderr, "%s\n", tutti_error_message()), exit(1);
}
static void begin(void) { check(tutti_comm_from_env(0, &comm)), rank = tutti_comm_rank(comm); }
static void end(void) { tutti_comm_destroy(comm); }
static void give(void *data, long bytes) { check(tutti_send(comm, data, bytes, TUTTI_UINT8, !rank, 0, TUTTI_HOST, NULL)); }
static void take(void *data, long bytes) {
    check(tutti_receive(comm, data, bytes, TUTTI_UINT8, !rank, 0, NULL, TUTTI_HOST, NULL));
}
#else
#include <mpi.h>
static void begin(void) { MPI_Init(NULL, NULL), MPI_Comm_rank(MPI_COMM_WORLD, &rank); }
static void end(void) { MPI_Finalize(); }
static void give(void *data, long bytes) { MPI_Send(data, bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD); }
static void take(void *data, long bytes) { MPI_Recv(data, bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); }
#endif

enum { BATCHES = 7 };
static const double BATCH_SECONDS = 0.01;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Rank 0's mean seconds for one way. Its data goes round between its two buffers. */
static double batch(unsigned char *buffers[2], long bytes, int trips) {
    double time = now();
    for (int trip = 0; trip < trips; trip++) {
        if (rank == 0) give(buffers[trip % 2], bytes), take(buffers[1 - trip % 2], bytes);
        else take(buffers[0], bytes), give(buffers[0], bytes);
    }
    time = (now() - time) / trips / 2;
    (rank ? take : give)(&time, sizeof time);
    return time;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    begin();
    if (!rank) puts("op,ranks,bytes,time_us");
    for (int arg = 1; arg < argc; arg++) {
        long bytes = atol(argv[arg]), room = (bytes / 4096 + 1) * 4096;
        unsigned char *buffers[2] = {aligned_alloc(4096, room), aligned_alloc(4096, room)};
        for (long i = 0; i < bytes; i++) buffers[0][i] = rank ? 0 : i % 251 + 1, buffers[1][i] = 0;
        int trips = 2;
        batch(buffers, bytes, trips);
        while (batch(buffers, bytes, trips) * 2 * trips < BATCH_SECONDS) trips *= 2;
        double times[BATCHES];
        for (int at = 0; at < BATCHES; at++) times[at] = batch(buffers, bytes, trips);
        qsort(times, BATCHES, sizeof *times, ascending);
        for (long i = 0; i < bytes; i++)
            if (buffers[!rank][i] != i % 251 + 1) return fprintf(stderr, "byte %ld is wrong\n", i), 1;
        if (!rank) printf("pingpong,2,%ld,%.3f\n", bytes, times[BATCHES / 2] * 1e6);
        free(buffers[0]), free(buffers[1]);
    }
    end();
}
