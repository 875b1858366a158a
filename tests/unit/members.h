/* A group whose members are threads of the test's process. */
#ifndef LLMBATCH_TESTS_MEMBERS_H
#define LLMBATCH_TESTS_MEMBERS_H

#include "llmbatch/cluster/group.h"

typedef void MemberMain(Group *group, void *context);

/* Runs `count` members to their end. The first group of several starts MPI. */
void members_run(int count, MemberMain *run, void *context);

#endif
