/* The root attributes of a part: which job and records it belongs to, what made it, and its counts,
 * which spare a reader of many parts their datasets. Strings have a fixed length, because HDF5
 * keeps those of variable length where no checksum covers them. */
#ifndef LLMBATCH_STORE_PART_ATTRIBUTES_H
#define LLMBATCH_STORE_PART_ATTRIBUTES_H

#include "hdf5_file.h"
#include "llmbatch/store/part_reader.h"
#include "llmbatch/store/part_writer.h"

enum { ATTRIBUTE_STRING_SIZE = 64 };

typedef struct {
    char job_id[ATTRIBUTE_STRING_SIZE];
    PartCounts counts;
    int64_t asked_rows; /* or ASKED_ROWS_UNKNOWN */
} PartAttributes;

/* For a new file, in which they then lie together at the start. The counts are 0. */
MUST_CHECK bool part_attributes_create(Hdf5File *file, const Manifest *manifest, int64_t part,
                                       const PartOrigin *origin, Error *error);
MUST_CHECK bool part_attributes_set_counts(Hdf5File *file, const PartCounts *counts,
                                           int64_t asked_rows, Error *error);

/* Fails unless the file is a part in our format, and, unless `manifest` is NULL, that very part. */
MUST_CHECK bool part_attributes_read(Hdf5File *file, const Manifest *manifest, int64_t part,
                                     PartAttributes *attributes, Error *error);
MUST_CHECK bool part_attributes_read_origin(Hdf5File *file, StoredOrigin *origin, Error *error);

#endif
