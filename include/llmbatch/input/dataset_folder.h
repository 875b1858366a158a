/* A folder as input: a dataset from the hub, one that `datasets` saved, or any folder of files. */
#ifndef LLMBATCH_INPUT_DATASET_FOLDER_H
#define LLMBATCH_INPUT_DATASET_FOLDER_H

#include "llmbatch/base/error.h"
#include "llmbatch/base/memory.h"

/* Owns its strings. */
typedef ARRAY(char *) PathList;

void path_list_free(PathList *paths);

/* Whether the folder is a job's output, which holds no files of records. */
MUST_CHECK bool dataset_folder_is_output(const char *folder, bool *is_output, Error *error);

/* Appends the paths of the folder's files of records, in an order that depends only on their names.
 * Fails where the folder has none, has several splits, or is known to lack a file. */
MUST_CHECK bool dataset_folder_list(const char *folder, PathList *paths, Error *error);

#endif
