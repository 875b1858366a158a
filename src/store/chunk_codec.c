#include "chunk_codec.h"

/* A frame's fifth byte has this bit set where a checksum ends the frame (RFC 8878). */
enum { FRAME_DESCRIPTOR = 4, FRAME_HAS_CHECKSUM = 1 << 2 };

/* Shuffled, a chunk is one plane for each byte of an element. */
static inline void move_bytes(char *restrict to, const char *restrict from, size_t size,
                              size_t planes, bool into_planes) {
    size_t count = size / planes;
    for (size_t element = 0; element < count; element++) {
        for (size_t plane = 0; plane < planes; plane++) {
            size_t shuffled = plane * count + element;
            size_t plain = element * planes + plane;
            to[into_planes ? shuffled : plain] = from[into_planes ? plain : shuffled];
        }
    }
}

/* The common sizes are spelled out so that their loops vectorise. */
static inline void transpose(char *to, const char *from, size_t size, size_t element_size,
                             bool into_planes) {
    if (element_size == 1) {
        memcpy(to, from, size);
    } else if (element_size == 2) {
        move_bytes(to, from, size, 2, into_planes);
    } else if (element_size == 4) {
        move_bytes(to, from, size, 4, into_planes);
    } else {
        move_bytes(to, from, size, element_size, into_planes);
    }
}

static char *resize(Buffer *buffer, size_t size) {
    buffer_truncate(buffer, 0);
    return buffer_extend(buffer, size);
}

void chunk_encode(ChunkCodec *codec, Text chunk, size_t element_size, Buffer *frame) {
    if (!codec->compressor) {
        codec->compressor = zstd_filter_compressor(FILTER_ZSTD_LEVEL);
        REQUIRE(codec->compressor);
    }
    char *shuffled = resize(&codec->shuffled, chunk.size);
    transpose(shuffled, chunk.data, chunk.size, element_size, true);
    size_t capacity = ZSTD_compressBound(chunk.size);
    size_t size =
        ZSTD_compress2(codec->compressor, resize(frame, capacity), capacity, shuffled, chunk.size);
    if (ZSTD_isError(size)) {
        die("cannot compress: %s", ZSTD_getErrorName(size));
    }
    buffer_truncate(frame, size);
}

bool chunk_decode(ChunkCodec *codec, Text frame, size_t element_size, char *chunk, size_t size,
                  Error *error) {
    if (ZSTD_getFrameContentSize(frame.data, frame.size) != size ||
        ZSTD_findFrameCompressedSize(frame.data, frame.size) != frame.size) {
        return FAIL(error, "damaged: not a zstd frame of the chunk's size");
    }
    if (!(frame.data[FRAME_DESCRIPTOR] & FRAME_HAS_CHECKSUM)) {
        return FAIL(error, "it has no checksum, so it is damaged or another program rewrote it");
    }
    if (!codec->decompressor) {
        codec->decompressor = ZSTD_createDCtx();
        REQUIRE(codec->decompressor);
    }
    char *shuffled = resize(&codec->shuffled, size);
    size_t got = ZSTD_decompressDCtx(codec->decompressor, shuffled, size, frame.data, frame.size);
    if (got != size) {
        return FAIL(error, "damaged: %s", ZSTD_getErrorName(got));
    }
    transpose(chunk, shuffled, size, element_size, false);
    return true;
}

void chunk_codec_clear(ChunkCodec *codec) {
    ZSTD_freeCCtx(codec->compressor);
    ZSTD_freeDCtx(codec->decompressor);
    buffer_free(&codec->shuffled);
    *codec = (ChunkCodec){0};
}
