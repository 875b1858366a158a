/* What status, verify and show share: the folder that they were given, and which parts it has. */
#ifndef LLMBATCH_CLI_OUTPUT_FOLDER_H
#define LLMBATCH_CLI_OUTPUT_FOLDER_H

#include "llmbatch/job/options.h"
#include "llmbatch/store/folder.h"

typedef struct {
    const char *path;
    Manifest *manifest;
    bool has_success; /* looked at before the parts, so that a running job cannot make it wrong */
    bool *done;       /* for each part */
    int64_t missing_count;
} OutputFolder;

typedef ExitCode FolderCommand(const OutputFolder *folder, const Options *options);

/* Runs the command on the first operand, or refuses what is no output folder. */
ExitCode output_folder_run(const Options *options, FolderCommand *command);

/* Adds up the parts that exist. Fails also if the folder is complete and _SUCCESS disagrees. */
MUST_CHECK bool output_folder_count(const OutputFolder *folder, PartCounts *sum, Error *error);

/* Appends the indices that are not done, as in "1,4-7", which is also how sbatch takes an array.
 * After `limit` ranges it ends with "...". */
void append_missing(Buffer *text, const bool *done, int64_t count, int64_t limit);

/* Writes the text to standard output and empties it. cli_main() checks the stream at the end. */
void print_buffer(Buffer *text);

#endif
