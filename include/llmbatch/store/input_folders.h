/* The output folders that a job takes as its input. Each part is an input file, and each of its
 * rows a record. Once all folders are added, any thread may read them. */
#ifndef LLMBATCH_STORE_INPUT_FOLDERS_H
#define LLMBATCH_STORE_INPUT_FOLDERS_H

#include "llmbatch/input/dataset_folder.h"
#include "llmbatch/input/stored_row.h"
#include "llmbatch/store/manifest.h"

typedef struct {
    char *path;
    Manifest *manifest;
} InputFolder;

typedef struct {
    StoredRowSource source; /* for a Reading */
    int32_t query_count;    /* how many of each target's best ids a record has */
    ARRAY(InputFolder) folders;
} InputFolders;

InputFolders *input_folders_create(int32_t query_count);
void input_folders_free(InputFolders *inputs); /* accepts NULL */

/* Appends the paths of the folder's parts. Fails if it is unfinished, or has too few ids. */
MUST_CHECK bool input_folders_add(InputFolders *inputs, const char *path, PathList *parts,
                                  Error *error);

#endif
