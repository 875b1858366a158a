/* Whole files and paths. Errors name the path. */
#ifndef LLMBATCH_BASE_FILE_H
#define LLMBATCH_BASE_FILE_H

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"

/* The caller frees the result. */
char *path_join(const char *directory, const char *name);

/* What follows the last slash; points into `path`. */
const char *path_name(const char *path);

typedef enum { PATH_ABSENT, PATH_DIRECTORY, PATH_FILE } PathKind;

/* A path is absent only where the system says so. Any other failure is an error, and so is a
 * symbolic link that leads nowhere. Whatever is not a directory is a file. */
MUST_CHECK bool path_examine(const char *path, PathKind *kind, Error *error);
MUST_CHECK bool path_check_exists(const char *path, bool *exists, Error *error);
MUST_CHECK bool directory_has(const char *directory, const char *name, bool *exists, Error *error);

/* False also where the system fails to answer, so only true may be relied on. To learn that a file
 * is absent, use one of the three above. */
bool path_exists(const char *path);

/* The path, or else its nearest parent that exists; NULL on failure. The caller frees it. */
char *path_nearest_existing(const char *path, Error *error);

/* Like mkdir -p; safe when several processes race. */
MUST_CHECK bool make_directories(const char *path, Error *error);

/* Replaces the buffer's bytes with the file's. */
MUST_CHECK bool file_read(const char *path, Buffer *content, Error *error);

/* The same, less the byte order mark that some editors put before UTF-8. */
MUST_CHECK bool file_read_text(const char *path, Buffer *content, Error *error);

/* Move exactly `size` bytes at `offset`, or return false with errno set. */
MUST_CHECK bool file_write_at(int descriptor, const void *data, size_t size, int64_t offset);
MUST_CHECK bool file_read_at(int descriptor, void *data, size_t size, int64_t offset);

#endif
