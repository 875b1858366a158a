/* What HDF5's shuffle filter and then the zstd filter do to a chunk, done without HDF5 so that it
 * needs no lock. A codec belongs to one thread; all zeros is a new one. */
#ifndef LLMBATCH_STORE_CHUNK_CODEC_H
#define LLMBATCH_STORE_CHUNK_CODEC_H

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"
#include "zstd_filter.h"

typedef struct {
    ZSTD_CCtx *compressor;
    ZSTD_DCtx *decompressor;
    Buffer shuffled;
} ChunkCodec;

/* Replaces the bytes of `frame`. */
void chunk_encode(ChunkCodec *codec, Text chunk, size_t element_size, Buffer *frame);

/* Fills `chunk`. Fails unless the frame holds exactly `size` bytes and their checksum. */
MUST_CHECK bool chunk_decode(ChunkCodec *codec, Text frame, size_t element_size, char *chunk,
                             size_t size, Error *error);

void chunk_codec_clear(ChunkCodec *codec);

#endif
