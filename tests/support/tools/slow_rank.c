/* Supervises no work while the rank in argv[1] is slow to send its reports or verdicts. Each rank
 * prints how many of those it sent and received, counted through MPI's profiling interface. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/supervisor.h"
#include "llmbatch/cluster/world.h"

static const double delay_seconds = 0.6; /* more than twice the time between reports */
static long slow_rank;
static int sent, received;

static bool is_supervision(int tag) {
    return tag == CHANNEL_REPORT || tag == CHANNEL_VERDICT;
}

int MPI_Isend(const void *buf, int count, MPI_Datatype datatype, int dest, int tag, MPI_Comm comm,
              MPI_Request *request) {
    if (is_supervision(tag)) {
        sent++;
        sleep_seconds(world_rank() == slow_rank ? delay_seconds : 0);
    }
    return PMPI_Isend(buf, count, datatype, dest, tag, comm, request);
}

int MPI_Irecv(void *buf, int count, MPI_Datatype datatype, int source, int tag, MPI_Comm comm,
              MPI_Request *request) {
    received += is_supervision(tag);
    return PMPI_Irecv(buf, count, datatype, source, tag, comm, request);
}

static ExitCode rest(void *context) {
    (void)context;
    sleep_seconds(2 * delay_seconds);
    return EXIT_DONE;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    slow_rank = strtol(argv[1], NULL, 10);
    ExitCode code = supervise(&(SupervisedJob){.timeout = 60, .work = rest});
    REQUIRE(printf("%d %d %d\n", world_rank(), sent, received) > 0);
    return (int)code;
}
