/* What srun's environment allows, also to MPI libraries that the tests are not built with. */
#include <stdlib.h>
#include <sys/resource.h>

#include "llmbatch/cluster/launch.h"
#include "unit.h"

/* As Slurm's cray_shasta plug-in leaves it. */
static void enter_cray_step(void) {
    ck_assert(unsetenv("PMIX_RANK") == 0 && unsetenv("PMI_FD") == 0);
    ck_assert(setenv("SLURM_STEP_NUM_TASKS", "2", 1) == 0 && setenv("PALS_RANKID", "0", 1) == 0);
}

START_TEST(only_open_mpi_is_refused_without_pmix) {
    enter_cray_step();
    Error error;
    ck_assert(launch_prepare(false, &error));
    ck_assert(!launch_prepare(true, &error));
    assert_contains(error.message, "--mpi=pmix");
}
END_TEST

START_TEST(tasks_that_did_not_meet_are_refused) {
    enter_cray_step();
    Error error;
    ck_assert(launch_check_size(2, &error));
    ck_assert(!launch_check_size(1, &error));
    assert_contains(error.message, "srun started 2 tasks, but MPI found no other");
}
END_TEST

/* As `srun -n1 --mpi=pmi2 bash` leaves it, and as MPICH's `mpiexec -n 2` does in that shell. */
START_TEST(only_a_lone_task_does_without_pmi) {
    ck_assert(unsetenv("PMIX_RANK") == 0 && setenv("SLURM_STEP_NUM_TASKS", "1", 1) == 0);
    ck_assert(setenv("PMI_FD", "11", 1) == 0 && setenv("PMI_SIZE", _i == 1 ? "1" : "2", 1) == 0);
    Error error;
    ck_assert(launch_prepare(false, &error));
    ck_assert_int_eq(getenv("PMI_FD") == NULL, _i == 1);
}
END_TEST

START_TEST(the_limit_on_descriptors_is_raised) {
    struct rlimit limit;
    ck_assert_int_eq(getrlimit(RLIMIT_NOFILE, &limit), 0);
    limit.rlim_cur = 64;
    ck_assert_int_eq(setrlimit(RLIMIT_NOFILE, &limit), 0);
    Error error;
    ck_assert(launch_prepare(false, &error));
    ck_assert_int_eq(getrlimit(RLIMIT_NOFILE, &limit), 0);
    ck_assert_uint_eq(limit.rlim_cur, limit.rlim_max);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_test(tests, only_open_mpi_is_refused_without_pmix);
    tcase_add_test(tests, tasks_that_did_not_meet_are_refused);
    tcase_add_loop_test(tests, only_a_lone_task_does_without_pmi, 1, 3);
    tcase_add_test(tests, the_limit_on_descriptors_is_raised);
    return "launch";
}
