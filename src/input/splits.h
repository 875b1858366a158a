/* Telling from their names and the card whether a folder's files are one whole split. */
#ifndef LLMBATCH_INPUT_SPLITS_H
#define LLMBATCH_INPUT_SPLITS_H

#include "llmbatch/input/dataset_folder.h"

/* `names` are the files' paths below the folder, sorted. The error names what was found. */
MUST_CHECK bool splits_check_one_whole(const char *folder, const PathList *names, Error *error);

#endif
