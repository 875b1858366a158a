/* A file that gets its name only once it is whole and on disk.
 *
 * What holds however many jobs share the folder, and wherever one of them is killed:
 * 1. A draft's name has 128 random bits, so no two hosts or jobs pick the same, and no reader takes
 *    it for output. Only the job that made a draft writes to it.
 * 2. A draft is synced and closed, both without error, before it is linked to its name.
 * 3. link() never replaces a file. The first to publish a name wins, and its file never changes.
 * 4. The folder is synced before publishing counts as done.
 * 5. Any job may remove all drafts once the folder is complete. So a draft that fails has failed
 *    only if its name is still free: otherwise another job has done the work. */
#ifndef LLMBATCH_STORE_DRAFT_H
#define LLMBATCH_STORE_DRAFT_H

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"

#define DRAFT_PREFIX ".llmbatch-"
#define DRAFT_SUFFIX ".tmp"

typedef struct {
    char *folder;
    char *path;     /* where it is written */
    int descriptor; /* for reading and writing; -1 once closed */
} Draft;

Draft *draft_create(const char *folder, Error *error);

/* `path` lies in the draft's folder. Succeeds also if a file was there first. */
MUST_CHECK bool draft_publish(Draft *draft, const char *path, Error *error);

/* Closes the draft and removes its temporary name. Accepts NULL. */
void draft_discard(Draft *draft);

/* All three steps, for a small file. */
MUST_CHECK bool draft_publish_text(const char *folder, const char *path, Text text, Error *error);

/* A fresh path of the kind that drafts have, which the caller frees, and the test for such names.
 */
char *draft_new_path(const char *folder);
bool draft_is_name(const char *name);

/* Makes the folder's entries durable. */
MUST_CHECK bool folder_sync(const char *folder, Error *error);

#endif
