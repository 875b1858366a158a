/* Workers that act together, such as a replica's shards, and the host-memory collectives among
 * them.
 *
 * Members are threads, of one rank or of several. Each has its own Group and uses it from one
 * thread at a time. NULL is a group of one, which needs no MPI. Unless it says otherwise, a
 * function is collective: all members call it, in the same order, with the same sizes. None returns
 * an error: a failed transfer dies, and a peer that never answers is the supervisor's to name. */
#ifndef LLMBATCH_CLUSTER_GROUP_H
#define LLMBATCH_CLUSTER_GROUP_H

#include "llmbatch/base/common.h"

typedef struct Group Group;

/* Not collective. */
int group_size(const Group *group);
int group_index(const Group *group);

/* Between two members alone. A send may wait for the matching receive, and a meeting does. */
void group_send(Group *group, int member, const void *data, size_t bytes);
void group_receive(Group *group, int member, void *data, size_t bytes);
void group_meet(Group *group, int member);

/* From member 0. */
void group_broadcast(Group *group, void *data, size_t bytes);

/* `all` gets every member's `bytes`, in the members' order. It must not overlap `mine`. */
void group_all_gather(Group *group, const void *mine, void *all, size_t bytes);

/* Sums in place, in the members' order whatever the count, so all get the same bits. */
void group_sum_floats(Group *group, float *values, size_t count);
void group_sum_integers(Group *group, uint64_t *values, size_t count);

int64_t group_minimum(Group *group, int64_t value);

/* Waits until no member in this process is more than GROUP_PACE of these calls behind. */
enum { GROUP_PACE = 16 };
void group_keep_pace(Group *group);

#endif
