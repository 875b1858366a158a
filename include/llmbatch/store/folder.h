/* An output folder as a whole. Nothing here takes a lock, and all of it is safe while other jobs
 * write to the folder, except folder_clear() and folder_replace(). */
#ifndef LLMBATCH_STORE_FOLDER_H
#define LLMBATCH_STORE_FOLDER_H

#include "llmbatch/store/part.h"

#define SUCCESS_NAME "_SUCCESS"

/* Sets done[p] for each of the manifest's parts, from one listing of the folder. */
MUST_CHECK bool folder_list_parts(const char *folder, const Manifest *manifest, bool *done,
                                  Error *error);

MUST_CHECK bool folder_has_all_parts(const char *folder, const Manifest *manifest, bool *has_all,
                                     Error *error);

/* Whether the folder holds a part or _SUCCESS. False for one that does not exist. */
MUST_CHECK bool folder_has_output(const char *folder, bool *has_output, Error *error);

/* Adds the counts of one part to `sum`, reading only its metadata. */
MUST_CHECK bool folder_count_part(const char *folder, const Manifest *manifest, int64_t part,
                                  PartCounts *sum, Error *error);

/* Sets counts[p] for each part p that is `wanted`, reading only metadata, of many parts at once.
 * The error is that of the first part that fails, such as one of another job. */
MUST_CHECK bool folder_count_parts(const char *folder, const Manifest *manifest, const bool *wanted,
                                   PartCounts *counts, Error *error);

/* Publishes _SUCCESS if every part exists, and says whether that is so. A complete folder also
 * loses the temporary files that killed jobs left. One that lacks a part loses its _SUCCESS, so
 * call this also before redoing parts that the user removed. */
MUST_CHECK bool folder_finish(const char *folder, const Manifest *manifest, bool *complete,
                              Error *error);

/* The same, and adds up the parts that exist and whose index mod `share_count` is `share`. No part
 * is opened twice, and those of other shares only if the folder is complete. */
MUST_CHECK bool folder_finish_share(const char *folder, const Manifest *manifest, int32_t share,
                                    int32_t share_count, PartCounts *sum, bool *complete,
                                    Error *error);

/* Fails unless _SUCCESS states these counts, which are those of each of the manifest's parts. */
MUST_CHECK bool folder_check_success(const char *folder, const Manifest *manifest,
                                     const PartCounts *counts, Error *error);

/* Counts the files that are named like parts but are not among the manifest's. */
MUST_CHECK bool folder_count_strays(const char *folder, const Manifest *manifest, int64_t *count,
                                    int64_t *first, Error *error);

/* Removes the files that llmbatch made and no others, in an order that leaves a job that can be
 * resumed or overwritten if it is cut short. */
MUST_CHECK bool folder_clear(const char *folder, Error *error);

/* Clears the folder for the job `successor`. Refuses if the manifest is damaged and a part is that
 * job's own, since --overwrite stands in scripts that are run again to resume. */
MUST_CHECK bool folder_replace(const char *folder, const Manifest *successor, Error *error);

/* Checks that a file can be written, synced and linked there, and leaves nothing behind. */
MUST_CHECK bool folder_probe(const char *folder, Error *error);

/* Opens a file without a name in the folder, for reading and writing; -1 on failure. */
int folder_open_scratch(const char *folder, Error *error);

/* Removes this process's temporary files, and keeps it from making or publishing more. For any
 * thread, just before the process exits. */
void folder_abandon_drafts(void);

#endif
