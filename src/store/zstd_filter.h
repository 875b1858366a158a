/* HDF5's registered filter 32015: a chunk is one zstd frame that states its content's size. Ours
 * also carry the content's checksum. The plug-in is built from this too, so it uses nothing but
 * zstd and the C library. */
#ifndef LLMBATCH_STORE_ZSTD_FILTER_H
#define LLMBATCH_STORE_ZSTD_FILTER_H

#include <hdf5.h>
#include <zstd.h>

/* On shuffled logprobs, the first level is both the fastest and the smallest. */
enum { FILTER_ZSTD = 32015, FILTER_ZSTD_LEVEL = 1 };

extern const H5Z_class2_t zstd_filter_class;

/* A context that makes such frames, or NULL. */
ZSTD_CCtx *zstd_filter_compressor(int level);

#endif
