#include "members.h"

#include "llmbatch/base/memory.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/world.h"
#include "unit.h"

typedef struct {
    pthread_t thread;
    Group *group;
    MemberMain *run;
    void *context;
} Member;

static void start_mpi_once(void) {
    static bool started;
    if (started) {
        return;
    }
    started = true;
    /* One process needs no network, and probing for one is most of a start. */
    ck_assert_int_eq(setenv("OMPI_MCA_pml", "ob1", 1), 0);
    ck_assert_int_eq(setenv("OMPI_MCA_btl", "self", 1), 0);
    ck_assert_int_eq(setenv("OMPI_MCA_osc", "sm", 1), 0);
    ck_assert_int_eq(setenv("HWLOC_COMPONENTS", "-opencl,-gl", 1), 0);
    Error error;
    assert_ok(world_start(&error), error);
    ck_assert_int_eq(atexit(world_stop), 0);
}

static void *run_member(void *argument) {
    Member *member = argument;
    member->run(member->group, member->context);
    return NULL;
}

void members_run(int count, MemberMain *run, void *context) {
    if (count == 1) {
        run(NULL, context);
        return;
    }
    start_mpi_once();
    WorkerAddress *addresses = NEW_ARRAY(WorkerAddress, count);
    Member *members = NEW_ARRAY(Member, count);
    for (int i = 0; i < count; i++) {
        addresses[i].worker = i;
    }
    for (int i = 0; i < count; i++) {
        members[i] =
            (Member){.group = group_create(0, addresses, count, i), .run = run, .context = context};
    }
    for (int i = 0; i < count; i++) {
        members[i].thread = thread_start("member", run_member, &members[i]);
    }
    for (int i = 0; i < count; i++) {
        thread_join(members[i].thread);
        group_free(members[i].group);
    }
    free(members);
    free(addresses);
}
