#include "column_reader.h"

#include <inttypes.h>

/* Bounds the memory that a file can make a reader take, unless one item is larger. */
static const size_t chunk_bytes_limit = 64 * MIB;

/* The four checks need HDF5's lock. */

static bool check_type(const ColumnReader *reader, Error *error) {
    hid_t type = H5Dget_type(reader->dataset);
    bool ok = H5Tequal(type, hdf5_element_type(reader->column.type)) > 0;
    hdf5_release(type);
    return ok || FAIL(error, "it has the wrong type");
}

static bool check_shape(ColumnReader *reader, Error *error) {
    hsize_t shape[H5S_MAX_RANK] = {0};
    hid_t space = H5Dget_space(reader->dataset);
    int rank = H5Sget_simple_extent_dims(space, shape, NULL);
    hdf5_release(space);
    reader->length = (int64_t)shape[0];
    return (rank == (reader->column.width > 0 ? 2 : 1) && reader->length >= 0 &&
            shape[1] == (hsize_t)reader->column.width) ||
           FAIL(error, "it has the wrong shape");
}

static bool check_chunks(ColumnReader *reader, hid_t creation, Error *error) {
    hsize_t chunk[2] = {0};
    bool ok = H5Pget_layout(creation) == H5D_CHUNKED && H5Pget_chunk(creation, 2, chunk) > 0 &&
              chunk[0] >= 1 && chunk[1] == (hsize_t)reader->column.width &&
              chunk[0] <= MAX(chunk_bytes_limit / column_item_size(&reader->column), 1);
    reader->chunk_items = (int64_t)chunk[0];
    return ok || FAIL(error, "it is not chunked as llmbatch writes it");
}

static bool check_filters(hid_t creation, Error *error) {
    const H5Z_filter_t expected[] = {H5Z_FILTER_SHUFFLE, FILTER_ZSTD};
    bool ok = H5Pget_nfilters(creation) == (int)COUNT_OF(expected);
    for (unsigned i = 0; ok && i < COUNT_OF(expected); i++) {
        ok = H5Pget_filter2(creation, i, NULL, NULL, NULL, 0, NULL, NULL) == expected[i];
    }
    return ok || FAIL(error, "its filters are not shuffle and zstd");
}

bool column_reader_open(ColumnReader *reader, Hdf5File *file, ChunkCodec *codec, Column column,
                        Error *error) {
    *reader = (ColumnReader){.file = file, .codec = codec, .column = column, .chunk_index = -1};
    hdf5_enter();
    reader->dataset = H5Dopen2(file->id, column.name, H5P_DEFAULT);
    hid_t creation = H5Dget_create_plist(reader->dataset);
    bool ok = creation >= 0 && check_type(reader, error) && check_shape(reader, error) &&
              check_chunks(reader, creation, error) && check_filters(creation, error);
    hdf5_release(creation);
    return hdf5_leave(file, ok, error) || FAIL_WITHIN(error, "%s", column.name);
}

void column_reader_clear(ColumnReader *reader) {
    buffer_free(&reader->frame);
    buffer_free(&reader->chunk);
    *reader = (ColumnReader){0};
}

/* Needs HDF5's lock. HDF5 2 reads nothing into too small a buffer, and gives the size it needs. */
static bool read_chunk(hid_t dataset, const hsize_t *offset, uint32_t *skipped_filters,
                       Buffer *frame) {
#if H5_VERSION_GE(2, 0, 0)
    size_t size = frame->size;
    return H5Dread_chunk2(dataset, H5P_DEFAULT, offset, skipped_filters, frame->data, &size) >= 0 &&
           size == frame->size;
#else
    return H5Dread_chunk(dataset, H5P_DEFAULT, offset, skipped_filters, frame->data) >= 0;
#endif
}

static bool fetch_frame(ColumnReader *reader, int64_t index, size_t chunk_size, Error *error) {
    const hsize_t offset[] = {(hsize_t)(index * reader->chunk_items), 0};
    hsize_t size = 0;
    uint32_t skipped_filters = 0;
    hdf5_enter();
    bool found = H5Dget_chunk_storage_size(reader->dataset, offset, &size) >= 0 && size > 0;
    if (!hdf5_leave(reader->file, found || FAIL(error, "its size is 0"), error)) {
        if (!error->system_code) {
            error_add_context(error, "never written, or its index is damaged");
        }
        return false;
    }
    if (size > ZSTD_compressBound(chunk_size)) {
        return FAIL(error, "damaged: larger than a chunk can be");
    }
    buffer_truncate(&reader->frame, 0);
    (void)buffer_extend(&reader->frame, size);
    hdf5_enter();
    bool ok = read_chunk(reader->dataset, offset, &skipped_filters, &reader->frame) ||
              FAIL(error, "its size is not the one in its index");
    return hdf5_leave(reader->file, ok, error) &&
           (skipped_filters == 0 || FAIL(error, "it was stored without its filters"));
}

static bool load_chunk(ColumnReader *reader, int64_t index, Error *error) {
    size_t size = (size_t)reader->chunk_items * column_item_size(&reader->column);
    buffer_truncate(&reader->chunk, 0);
    bool ok = fetch_frame(reader, index, size, error) &&
              chunk_decode(reader->codec, buffer_text(&reader->frame),
                           column_element_size(&reader->column),
                           buffer_extend(&reader->chunk, size), size, error);
    reader->chunk_index = ok ? index : -1;
    return ok || FAIL_WITHIN(error, "%s, chunk %" PRId64, reader->column.name, index);
}

bool column_reader_view(ColumnReader *reader, int64_t first, Text *items, Error *error) {
    int64_t index = first / reader->chunk_items;
    if (index != reader->chunk_index && !load_chunk(reader, index, error)) {
        return false;
    }
    int64_t skipped = first % reader->chunk_items;
    int64_t count = MIN(reader->chunk_items - skipped, reader->length - first);
    size_t item_size = column_item_size(&reader->column);
    *items = (Text){reader->chunk.data + (size_t)skipped * item_size, (size_t)count * item_size};
    return true;
}
