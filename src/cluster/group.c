/* Members address each other by rank and channel, so threads of one rank and workers on different
 * nodes take the same path. */
#include "llmbatch/cluster/group.h"

#include <stdatomic.h>

#include "llmbatch/base/memory.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/world.h"
#include "transfer.h"

struct Group {
    int id, size, index;
    WorkerAddress *members;
    ARRAY(Transfer) pending;
    Buffer slices;
};

/* The calls to group_keep_pace() by each of this rank's workers, by group id. */
static atomic_int_fast64_t paces[MAX_GROUPS_PER_WORKER][MAX_WORKERS_PER_RANK];

_Static_assert(CHANNEL_GROUP +
                       MAX_GROUPS_PER_WORKER * MAX_WORKERS_PER_RANK * MAX_WORKERS_PER_RANK <=
                   32767,
               "a channel is an MPI tag, and the standard promises no higher one");

typedef void Adder(void *sum, const void *addend, size_t count);

Group *group_create(int id, const WorkerAddress *members, int size, int index) {
    REQUIRE(id >= 0 && id < MAX_GROUPS_PER_WORKER);
    if (size == 1) {
        return NULL;
    }
    Group *group = NEW(Group);
    group->id = id;
    group->size = size;
    group->index = index;
    group->members = duplicate(members, (size_t)size * sizeof *members);
    atomic_store(&paces[id][members[index].worker], 0);
    return group;
}

void group_free(Group *group) {
    if (group) {
        free(group->members);
        free(group->pending.items);
        buffer_free(&group->slices);
        free(group);
    }
}

int group_size(const Group *group) {
    return group ? group->size : 1;
}

int group_index(const Group *group) {
    return group ? group->index : 0;
}

static int channel_between(const Group *group, int sender, int receiver) {
    int inbox = group->id * MAX_WORKERS_PER_RANK + group->members[receiver].worker;
    return CHANNEL_GROUP + inbox * MAX_WORKERS_PER_RANK + group->members[sender].worker;
}

static void plan_send(Group *group, int member, const void *data, size_t size) {
    ARRAY_PUSH(&group->pending, (Transfer){.rank = group->members[member].rank,
                                           .channel = channel_between(group, group->index, member),
                                           .from = data,
                                           .size = size});
}

static void plan_receive(Group *group, int member, void *data, size_t size) {
    ARRAY_PUSH(&group->pending, (Transfer){.rank = group->members[member].rank,
                                           .channel = channel_between(group, member, group->index),
                                           .to = data,
                                           .size = size});
}

static void exchange(Group *group) {
    world_transfer(group->pending.items, group->pending.count);
    group->pending.count = 0;
}

void group_send(Group *group, int member, const void *data, size_t bytes) {
    plan_send(group, member, data, bytes);
    exchange(group);
}

void group_receive(Group *group, int member, void *data, size_t bytes) {
    plan_receive(group, member, data, bytes);
    exchange(group);
}

void group_meet(Group *group, int member) {
    const char ours = 0;
    char theirs = 0;
    plan_receive(group, member, &theirs, sizeof theirs);
    plan_send(group, member, &ours, sizeof ours);
    exchange(group);
}

void group_broadcast(Group *group, void *data, size_t bytes) {
    if (!group) {
        return;
    }
    if (group->index != 0) {
        plan_receive(group, 0, data, bytes);
    }
    for (int member = 1; group->index == 0 && member < group->size; member++) {
        plan_send(group, member, data, bytes);
    }
    exchange(group);
}

void group_all_gather(Group *group, const void *mine, void *all, size_t bytes) {
    memcpy((char *)all + (size_t)group_index(group) * bytes, mine, bytes);
    if (!group) {
        return;
    }
    for (int member = 0; member < group->size; member++) {
        if (member != group->index) {
            plan_receive(group, member, (char *)all + (size_t)member * bytes, bytes);
            plan_send(group, member, mine, bytes);
        }
    }
    exchange(group);
}

static size_t slice_start(const Group *group, size_t count, int member) {
    return count * (size_t)member / (size_t)group->size;
}

static size_t slice_count(const Group *group, size_t count, int member) {
    return slice_start(group, count, member + 1) - slice_start(group, count, member);
}

/* Each member adds up one slice and hands the sum round. MPI's own reduction would choose its
 * order of additions by the count, and so by the batch. */
static void sum(Group *group, char *values, size_t count, size_t width, Adder *add) {
    size_t own_count = slice_count(group, count, group->index);
    size_t own_bytes = own_count * width;
    char *own = values + slice_start(group, count, group->index) * width;
    buffer_truncate(&group->slices, 0);
    char *slices = buffer_extend(&group->slices, (size_t)group->size * own_bytes);
    memcpy(slices + (size_t)group->index * own_bytes, own, own_bytes);
    for (int member = 0; member < group->size; member++) {
        if (member != group->index) {
            plan_receive(group, member, slices + (size_t)member * own_bytes, own_bytes);
            plan_send(group, member, values + slice_start(group, count, member) * width,
                      slice_count(group, count, member) * width);
        }
    }
    exchange(group);

    memcpy(own, slices, own_bytes);
    for (int member = 1; member < group->size; member++) {
        add(own, slices + (size_t)member * own_bytes, own_count);
    }
    for (int member = 0; member < group->size; member++) {
        if (member != group->index) {
            plan_receive(group, member, values + slice_start(group, count, member) * width,
                         slice_count(group, count, member) * width);
            plan_send(group, member, own, own_bytes);
        }
    }
    exchange(group);
}

static void add_floats(void *sum, const void *addend, size_t count) {
    for (size_t i = 0; i < count; i++) {
        ((float *)sum)[i] += ((const float *)addend)[i];
    }
}

static void add_integers(void *sum, const void *addend, size_t count) {
    for (size_t i = 0; i < count; i++) {
        ((uint64_t *)sum)[i] += ((const uint64_t *)addend)[i];
    }
}

void group_sum_floats(Group *group, float *values, size_t count) {
    if (group) {
        sum(group, (char *)values, count, sizeof *values, add_floats);
    }
}

void group_sum_integers(Group *group, uint64_t *values, size_t count) {
    if (group) {
        sum(group, (char *)values, count, sizeof *values, add_integers);
    }
}

int64_t group_minimum(Group *group, int64_t value) {
    int64_t *all = NEW_ARRAY(int64_t, group_size(group));
    group_all_gather(group, &value, all, sizeof value);
    for (int member = 0; member < group_size(group); member++) {
        value = MIN(value, all[member]);
    }
    free(all);
    return value;
}

void group_keep_pace(Group *group) {
    if (!group) {
        return;
    }
    WorkerAddress own = group->members[group->index];
    int64_t least = atomic_fetch_add(&paces[group->id][own.worker], 1) + 1 - GROUP_PACE;
    PulseState before = pulse_enter(PULSE_EXCHANGING);
    for (int member = 0; member < group->size; member++) {
        WorkerAddress peer = group->members[member];
        for (double since = clock_seconds();
             peer.rank == own.rank && atomic_load(&paces[group->id][peer.worker]) < least;) {
            poll_pause(since);
        }
    }
    pulse_enter(before);
}
