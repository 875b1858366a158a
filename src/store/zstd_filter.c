#include "zstd_filter.h"

#include <stdint.h>
#include <stdlib.h>

ZSTD_CCtx *zstd_filter_compressor(int level) {
    ZSTD_CCtx *context = ZSTD_createCCtx();
    if (context && (ZSTD_isError(ZSTD_CCtx_setParameter(context, ZSTD_c_compressionLevel, level)) ||
                    ZSTD_isError(ZSTD_CCtx_setParameter(context, ZSTD_c_checksumFlag, 1)))) {
        ZSTD_freeCCtx(context);
        return NULL;
    }
    return context;
}

static size_t compress_chunk(void *to, size_t capacity, const void *from, size_t size, int level) {
    ZSTD_CCtx *context = zstd_filter_compressor(level);
    size_t made = context ? ZSTD_compress2(context, to, capacity, from, size) : 0;
    ZSTD_freeCCtx(context);
    return made;
}

/* Replaces the buffer and returns the bytes in it, or 0 on failure. HDF5's own allocator is
 * malloc(), and calling that directly lets one plug-in serve any copy of HDF5. */
static size_t run_filter(unsigned flags, size_t value_count, const unsigned values[], size_t size,
                         size_t *buffer_size, void **buffer) {
    int reading = (flags & H5Z_FLAG_REVERSE) != 0;
    unsigned long long capacity =
        reading ? ZSTD_getFrameContentSize(*buffer, size) : ZSTD_compressBound(size);
    /* No chunk is larger, and zstd's codes for "unknown" and "damaged" both are. */
    void *result = capacity > 0 && capacity <= UINT32_MAX ? malloc(capacity) : NULL;
    if (!result) {
        return 0;
    }
    int level = value_count > 0 ? (int)values[0] : FILTER_ZSTD_LEVEL;
    size_t made = reading ? ZSTD_decompress(result, capacity, *buffer, size)
                          : compress_chunk(result, capacity, *buffer, size, level);
    if (made == 0 || ZSTD_isError(made)) {
        free(result);
        return 0;
    }
    free(*buffer);
    *buffer = result;
    *buffer_size = capacity;
    return made;
}

const H5Z_class2_t zstd_filter_class = {.version = H5Z_CLASS_T_VERS,
                                        .id = FILTER_ZSTD,
                                        .encoder_present = 1,
                                        .decoder_present = 1,
                                        .name = "zstd",
                                        .filter = run_filter};
