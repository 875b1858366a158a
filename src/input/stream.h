/* The bytes of one input file, decompressed if it is gzip or zstd. Errors name the file. */
#ifndef LLMBATCH_INPUT_STREAM_H
#define LLMBATCH_INPUT_STREAM_H

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"

typedef struct InputStream InputStream;

/* Whether the path is a regular file that can be read. Never blocks on a pipe. */
MUST_CHECK bool input_stream_check(const char *path, Error *error);

/* The path must outlive the stream. */
InputStream *input_stream_open(const char *path, Error *error);
void input_stream_close(InputStream *stream); /* accepts NULL */

bool input_stream_is_archive(const InputStream *stream);

/* Appends `size` bytes, or fewer at the end. Fails on an archive that is cut or corrupt. */
MUST_CHECK bool input_stream_read(InputStream *stream, Buffer *bytes, size_t size, Error *error);

/* Goes to an offset in the decompressed bytes. Going back in an archive starts it again. */
MUST_CHECK bool input_stream_seek(InputStream *stream, int64_t offset, Error *error);

#endif
