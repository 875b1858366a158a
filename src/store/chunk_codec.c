#include "chunk_codec.h"

/* A frame's fifth byte has this bit set where a checksum ends the frame (RFC 8878). */
enum { FRAME_DESCRIPTOR = 4, FRAME_HAS_CHECKSUM = 1 << 2 };

enum { MIN_BLOCK_BYTES = 4096 };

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

/* With room for the worst case, zstd fails only for lack of memory. */
static void require_done(size_t result) {
    if (result != 0) {
        die("cannot compress: %s", ZSTD_getErrorName(result));
    }
}

void chunk_encode(ChunkCodec *codec, Text chunk, size_t element_size, Buffer *frame) {
    if (!codec->compressor) {
        codec->compressor = zstd_filter_compressor(FILTER_ZSTD_LEVEL);
        REQUIRE(codec->compressor);
    }
    char *shuffled = resize(&codec->shuffled, chunk.size);
    transpose(shuffled, chunk.data, chunk.size, element_size, true);
    size_t capacity = ZSTD_compressBound(chunk.size);
    ZSTD_outBuffer output = {resize(frame, capacity), capacity, 0};
    require_done(ZSTD_CCtx_setPledgedSrcSize(codec->compressor, chunk.size));
    /* A zstd block has one code table, and the planes differ: a block for each makes ids smaller.
     */
    size_t plane_size = chunk.size / element_size;
    size_t step = plane_size >= MIN_BLOCK_BYTES ? plane_size : chunk.size;
    for (size_t done = 0; done < chunk.size; done += step) {
        ZSTD_inBuffer input = {shuffled + done, step, 0};
        require_done(ZSTD_compressStream2(codec->compressor, &output, &input,
                                          done + step < chunk.size ? ZSTD_e_flush : ZSTD_e_end));
    }
    buffer_truncate(frame, output.pos);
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
