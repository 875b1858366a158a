#include "llmbatch/cluster/launch.h"

#include <stdlib.h>
#include <sys/resource.h>

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/log.h"

int32_t launch_number(const char *variable) {
    const char *text = getenv(variable);
    char *end = NULL;
    long number = text ? strtol(text, &end, 10) : -1;
    return number >= 0 && number <= INT32_MAX && end != text && *end == '\0' ? (int32_t)number : -1;
}

static bool has_pmix(void) {
    return getenv("PMIX_RANK") != NULL;
}

/* A batch script also sees SLURM_PROCID and SLURM_NTASKS, but has no step of its own. */
static int32_t step_tasks(void) {
    return launch_number("SLURM_STEP_NUM_TASKS");
}

bool launch_is_parallel(void) {
    return has_pmix() || step_tasks() > 1;
}

bool launch_is_first_task(void) {
    return !launch_is_parallel() || launch_number(has_pmix() ? "PMIX_RANK" : "SLURM_PROCID") <= 0;
}

/* Under Open MPI 4, a user's lone processes on a host share one session folder, which the first to
 * end removes while another may be starting. Nothing is kept there without peers. */
static void forgo_session_folder(void) {
    REQUIRE(setenv("OMPI_MCA_orte_create_session_dirs", "0", 0) == 0);
}

/* Slurm lets each task start MPI once, but the task of `srun --pty bash` is a shell in which
 * jobs follow each other. A lone task needs no launcher. */
static void leave_lone_step(void) {
    /* Open MPI aborts if it finds itself in a step without PMIx. */
    const char *const names[] = {"SLURM_STEP_ID", "SLURM_STEPID", "PMIX_RANK", "PMIX_NAMESPACE",
                                 "PMI_FD",        "PMI_RANK",     "PMI_SIZE"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        REQUIRE(unsetenv(names[i]) == 0);
    }
    forgo_session_folder();
}

static bool pmix_is_slurms(void) {
    const char *name = getenv("PMIX_NAMESPACE");
    return name && text_starts_with(text_of(name), text_of("slurm.pmix."));
}

/* As MPICH is started. Its mpiexec within the step would give a greater size. */
static bool is_alone_in_pmi(void) {
    return getenv("PMI_FD") && launch_number("PMI_SIZE") == 1;
}

/* NCCL takes a socket for each peer and channel, and raises the limit only in a replica's first
 * process. Where that is refused, the job may still fit. */
static void allow_many_descriptors(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        (void)setrlimit(RLIMIT_NOFILE, &limit);
    }
}

bool launch_prepare(bool needs_pmix, Error *error) {
    allow_many_descriptors();
    /* Without a launcher, Open MPI 4 would fork a daemon. */
    REQUIRE(setenv("OMPI_MCA_ess_singleton_isolated", "1", 0) == 0);
    /* Its discovery of the hardware would otherwise touch every GPU, and can hang on an X display.
     */
    REQUIRE(setenv("HWLOC_COMPONENTS", "-gl,-opencl", 0) == 0);
    if (step_tasks() == 1 && (pmix_is_slurms() || (!needs_pmix && is_alone_in_pmi()))) {
        leave_lone_step();
        return true;
    }
    if (has_pmix() || !needs_pmix) {
        return true;
    }
    if (step_tasks() < 0) {
        if (!getenv("PMI_FD")) {
            forgo_session_folder();
        }
        return true;
    }
    const char *cure = "add --mpi=pmix to srun, or start llmbatch with mpirun";
    if (step_tasks() == 1) {
        log_warning("srun gave this task no PMIx, so it runs alone; for more ranks, %s", cure);
        leave_lone_step();
        return true;
    }
    if (!getenv("PMI_FD")) {
        return FAIL(error, "srun started %d tasks without PMIx, so they cannot find each other; %s",
                    step_tasks(), cure);
    }
    if (launch_is_first_task()) {
        log_warning("srun gave PMI-2 and no PMIx, which most builds of Open MPI cannot use; if MPI "
                    "aborts now, %s",
                    cure);
    }
    return true;
}

bool launch_check_size(int32_t ranks, Error *error) {
    /* Under mpirun, the step is that of its daemons. */
    return ranks > 1 || step_tasks() <= 1 || has_pmix() ||
           FAIL(error,
                "srun started %d tasks, but MPI found no other; give srun the --mpi that this MPI "
                "library was built for, such as pmi2 for MPICH. `srun --mpi=list` has the choices",
                step_tasks());
}

int32_t launch_allocated_nodes(void) {
    /* mpirun's own step holds only the nodes that run its daemons. */
    bool in_own_step = step_tasks() > 0 && !getenv("OMPI_COMM_WORLD_SIZE");
    return launch_number(in_own_step ? "SLURM_STEP_NUM_NODES" : "SLURM_JOB_NUM_NODES");
}
