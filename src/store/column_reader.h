/* Reads one dataset of an open file, a chunk at a time. The chunks are fetched as they are stored
 * and decoded here, because HDF5 would give zeros for one that is missing, and would accept one
 * without a checksum. Errors name the dataset. */
#ifndef LLMBATCH_STORE_COLUMN_READER_H
#define LLMBATCH_STORE_COLUMN_READER_H

#include "chunk_codec.h"
#include "hdf5_file.h"

typedef struct {
    Hdf5File *file;
    ChunkCodec *codec;
    Column column;
    hid_t dataset; /* closes with the file */
    int64_t length, chunk_items;
    int64_t chunk_index; /* of the one that is held, or -1 */
    Buffer frame, chunk;
} ColumnReader;

/* Checks the dataset's type, width, chunks and filters. The file and the codec are borrowed. */
MUST_CHECK bool column_reader_open(ColumnReader *reader, Hdf5File *file, ChunkCodec *codec,
                                   Column column, Error *error);
void column_reader_clear(ColumnReader *reader);

/* The items from `first`, which is below the length, to the end of its chunk or of the dataset.
 * They last until the next call. */
MUST_CHECK bool column_reader_view(ColumnReader *reader, int64_t first, Text *items, Error *error);

#endif
