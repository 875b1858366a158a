/* Brings bytes of a checkpoint into the page cache before they are touched.
 *
 * A page fault reads little and waits for it, which on Lustre or NFS takes a round trip each time.
 * This reads large pieces in the files' order, several at once. The workers of a node share its
 * page cache, so each byte comes to the node once. It changes no result: what it fails to read is
 * left for the mapping to try again, and to report. */
#ifndef LLMBATCH_MODEL_CHECKPOINT_READ_AHEAD_H
#define LLMBATCH_MODEL_CHECKPOINT_READ_AHEAD_H

#include "llmbatch/model/checkpoint.h"

typedef struct {
    void *memory;
    size_t size;
    int descriptor; /* -1 if it is not to be read ahead */
} MappedFile;

/* The one whose mapping holds that address, or NULL. It is in checkpoint.c. */
const MappedFile *checkpoint_file_at(const Checkpoint *checkpoint, const char *address);

/* Whether it is known to be on this machine's own disk, where page faults are the faster way. */
bool descriptor_is_local(int descriptor);

typedef struct ReadAhead ReadAhead;

/* For one thread. Without a checkpoint, nothing may be wanted. */
ReadAhead *read_ahead_create(const Checkpoint *checkpoint);
void read_ahead_free(ReadAhead *ahead); /* waits for what was started */

/* Notes bytes for the next read_ahead_advance(). Those of another checkpoint are ignored. */
void read_ahead_want(ReadAhead *ahead, Text bytes);

/* Waits for all that the last call started, and starts on what was wanted since. */
void read_ahead_advance(ReadAhead *ahead);

#endif
