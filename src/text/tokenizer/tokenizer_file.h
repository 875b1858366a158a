/* tokenizer.json in memory. The vocabulary and the merges stay text: as a tree they would take most
 * of the time to load, and several times the file's size. */
#ifndef LLMBATCH_TOKENIZER_TOKENIZER_FILE_H
#define LLMBATCH_TOKENIZER_TOKENIZER_FILE_H

#include "llmbatch/base/json.h"

typedef struct {
    char *path;
    Buffer content;
    json_t *root;            /* all but the two below */
    Text vocabulary, merges; /* JSON that is yet to be checked; empty if absent */
} TokenizerFile;

/* Fills a zeroed file, which needs freeing after a failure too. */
MUST_CHECK bool tokenizer_file_read(TokenizerFile *file, const char *directory, Error *error);
void tokenizer_file_free(TokenizerFile *file);

#endif
