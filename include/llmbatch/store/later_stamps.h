/* The stamps that a job's input files have had since its manifest was written, each of a file that
 * was hashed again and found unchanged. They only spare the next start that work: the file that
 * holds them may be lost or removed at any time. */
#ifndef LLMBATCH_STORE_LATER_STAMPS_H
#define LLMBATCH_STORE_LATER_STAMPS_H

#include "llmbatch/store/manifest.h"

#define LATER_STAMPS_NAME ".llmbatch-stamps.json"

typedef struct {
    int64_t file;
    const char *text;
} LaterStamp;

/* Sets `stamps`, after a failure too, to a new array with an array of strings for each input. These
 * are empty if the file is absent, damaged or another job's. */
MUST_CHECK bool later_stamps_read(const char *folder, const Manifest *manifest, json_t **stamps,
                                  Error *error);

/* Keeps the latest few for each input, since tasks may each read a copy of their own. Of two jobs
 * that add at the same moment, one may lose what it added. */
MUST_CHECK bool later_stamps_add(const char *folder, const Manifest *manifest,
                                 const LaterStamp *stamps, size_t count, Error *error);

/* For a folder that has passed to another job. */
void later_stamps_remove(const char *folder);

#endif
