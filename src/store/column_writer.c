#include "column_writer.h"

#include "chunk_codec.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/store/packed_target.h"

enum { CHUNKS_PER_THREAD = 2 };

typedef struct {
    Column column;
    hid_t dataset;       /* 0 until its first chunk is written */
    int64_t length;      /* in items, written or not */
    int64_t chunk_items; /* the first dimension of a chunk */
    bool is_one_chunk;   /* known to end there, so that it needs no index and no padding */
    Buffer open_chunk;
} Stream;

typedef struct {
    Stream *stream;
    int64_t first, end; /* its items, without padding */
    Buffer chunk, frame;
} SealedChunk;

typedef struct {
    SealedChunk *chunks;
    int count;
} Round;

struct ColumnWriter {
    Hdf5File *file;
    ThreadPool *pool;
    size_t packed_size;
    Stream streams[COLUMN_COUNT];
    ChunkCodec *codecs; /* one for each thread */
    /* While the caller fills one round of chunks, the pool compresses the one before and writes
     * the one before that. Filling and writing each take one thread, so neither may wait for the
     * other. All but `filling` and the streams' open chunks is the pool's until its loop ends. */
    Round filling, compressing, writing;
    int round_capacity;
    bool write_failed;
    Error failure;
};

ColumnWriter *column_writer_create(Hdf5File *file, const TargetFormat *format, ThreadPool *pool) {
    ColumnWriter *writer = NEW(ColumnWriter);
    writer->file = file;
    writer->pool = pool;
    writer->packed_size = (size_t)packed_target_size(format);
    for (ColumnId id = 0; id < COLUMN_COUNT; id++) {
        Stream *stream = &writer->streams[id];
        stream->column = column_describe(id, format);
        stream->chunk_items = (int64_t)MAX(CHUNK_BYTES / column_item_size(&stream->column), 1);
    }
    writer->codecs = NEW_ARRAY(ChunkCodec, thread_pool_size(pool));
    writer->round_capacity = CHUNKS_PER_THREAD * thread_pool_size(pool);
    writer->filling.chunks = NEW_ARRAY(SealedChunk, writer->round_capacity);
    writer->compressing.chunks = NEW_ARRAY(SealedChunk, writer->round_capacity);
    writer->writing.chunks = NEW_ARRAY(SealedChunk, writer->round_capacity);
    return writer;
}

static void free_round(Round *round, int capacity) {
    for (int i = 0; i < capacity; i++) {
        buffer_free(&round->chunks[i].chunk);
        buffer_free(&round->chunks[i].frame);
    }
    free(round->chunks);
}

void column_writer_free(ColumnWriter *writer) {
    if (!writer) {
        return;
    }
    thread_pool_finish(writer->pool);
    for (ColumnId id = 0; id < COLUMN_COUNT; id++) {
        buffer_free(&writer->streams[id].open_chunk);
    }
    for (int i = 0; i < thread_pool_size(writer->pool); i++) {
        chunk_codec_clear(&writer->codecs[i]);
    }
    free_round(&writer->filling, writer->round_capacity);
    free_round(&writer->compressing, writer->round_capacity);
    free_round(&writer->writing, writer->round_capacity);
    free(writer->codecs);
    free(writer);
}

/* Groups and datasets are made under HDF5's lock. They record no times, so the same rows give the
 * same bytes. */

static bool provide_group(hid_t file, const Column *column) {
    char *name = string_format("%.*s", (int)strcspn(column->name, "/"), column->name);
    bool ok = H5Lexists(file, name, H5P_DEFAULT) > 0;
    if (!ok) {
        hid_t creation = H5Pcreate(H5P_GROUP_CREATE);
        hid_t group = H5Pset_obj_track_times(creation, false) >= 0
                          ? H5Gcreate2(file, name, H5P_DEFAULT, creation, H5P_DEFAULT)
                          : H5I_INVALID_HID;
        ok = group >= 0;
        hdf5_release(group);
        hdf5_release(creation);
    }
    free(name);
    return ok;
}

bool column_writer_begin(ColumnWriter *writer, Error *error) {
    hdf5_enter();
    bool ok = true;
    for (ColumnId id = 0; ok && id < COLUMN_COUNT; id++) {
        ok = provide_group(writer->file->id, &writer->streams[id].column);
    }
    return hdf5_leave(writer->file, ok, error);
}

static bool create_dataset(hid_t file, Stream *stream) {
    const Column *column = &stream->column;
    const int rank = column->width > 0 ? 2 : 1;
    const hsize_t width = (hsize_t)column->width;
    const hsize_t chunk[] = {(hsize_t)stream->chunk_items, width};
    const hsize_t empty[] = {0, width};
    const hsize_t unlimited[] = {H5S_UNLIMITED, width};
    const unsigned level = FILTER_ZSTD_LEVEL;
    hid_t space = stream->is_one_chunk ? H5Screate_simple(rank, chunk, NULL)
                                       : H5Screate_simple(rank, empty, unlimited);
    hid_t creation = H5Pcreate(H5P_DATASET_CREATE);
    if (H5Pset_obj_track_times(creation, false) >= 0 && H5Pset_chunk(creation, rank, chunk) >= 0 &&
        H5Pset_shuffle(creation) >= 0 &&
        H5Pset_filter(creation, FILTER_ZSTD, H5Z_FLAG_MANDATORY, 1, &level) >= 0) {
        stream->dataset = H5Dcreate2(file, column->name, hdf5_element_type(column->type), space,
                                     H5P_DEFAULT, creation, H5P_DEFAULT);
    }
    hdf5_release(creation);
    hdf5_release(space);
    return stream->dataset > 0;
}

static bool write_chunk(Hdf5File *file, const SealedChunk *sealed, Error *error) {
    Stream *stream = sealed->stream;
    const hsize_t offset[] = {(hsize_t)sealed->first, 0};
    const hsize_t shape[] = {(hsize_t)sealed->end, (hsize_t)stream->column.width};
    hdf5_enter();
    bool ok = (stream->dataset > 0 || create_dataset(file->id, stream)) &&
              (stream->is_one_chunk || H5Dset_extent(stream->dataset, shape) >= 0) &&
              H5Dwrite_chunk(stream->dataset, H5P_DEFAULT, 0, offset, sealed->frame.size,
                             sealed->frame.data) >= 0;
    return hdf5_leave(file, ok, error);
}

static void write_compressed(ColumnWriter *writer) {
    for (int i = 0; !writer->write_failed && i < writer->writing.count; i++) {
        writer->write_failed =
            !write_chunk(writer->file, &writer->writing.chunks[i], &writer->failure);
    }
}

static void write_or_compress(void *context, int64_t task, int thread) {
    ColumnWriter *writer = context;
    if (task == 0) {
        write_compressed(writer);
        return;
    }
    SealedChunk *sealed = &writer->compressing.chunks[task - 1];
    chunk_encode(&writer->codecs[thread], buffer_text(&sealed->chunk),
                 column_element_size(&sealed->stream->column), &sealed->frame);
}

static bool next_round(ColumnWriter *writer, Error *error) {
    thread_pool_finish(writer->pool);
    if (writer->write_failed) {
        return FAIL(error, "%s", writer->failure.message);
    }
    Round emptied = {.chunks = writer->writing.chunks};
    writer->writing = writer->compressing;
    writer->compressing = writer->filling;
    writer->filling = emptied;
    if (writer->compressing.count + writer->writing.count > 0) {
        thread_pool_start(writer->pool, 1 + writer->compressing.count, write_or_compress, writer);
    }
    return true;
}

/* Queues the open chunk, padded to full size as HDF5 demands, and starts another. */
static bool seal(ColumnWriter *writer, Stream *stream, Error *error) {
    size_t item_size = column_item_size(&stream->column);
    SealedChunk *sealed = &writer->filling.chunks[writer->filling.count++];
    sealed->stream = stream;
    sealed->first = stream->length - (int64_t)(stream->open_chunk.size / item_size);
    sealed->end = stream->length;
    size_t padding = (size_t)stream->chunk_items * item_size - stream->open_chunk.size;
    memset(buffer_extend(&stream->open_chunk, padding), 0, padding);

    Buffer spare = sealed->chunk;
    sealed->chunk = stream->open_chunk;
    stream->open_chunk = spare;
    buffer_truncate(&stream->open_chunk, 0);
    return writer->filling.count < writer->round_capacity || next_round(writer, error);
}

/* The items lie `stride` bytes apart. */
static bool append(ColumnWriter *writer, Stream *stream, const char *items, size_t stride,
                   int64_t count, Error *error) {
    size_t item_size = column_item_size(&stream->column);
    while (count > 0) {
        int64_t room = stream->chunk_items - stream->length % stream->chunk_items;
        size_t taken = (size_t)MIN(count, room);
        char *to = buffer_extend(&stream->open_chunk, taken * item_size);
        if (stride == item_size) {
            memcpy(to, items, taken * item_size);
        } else {
            for (size_t i = 0; i < taken; i++) {
                memcpy(to + i * item_size, items + i * stride, item_size);
            }
        }
        stream->length += (int64_t)taken;
        if (count >= room && !seal(writer, stream, error)) {
            return false;
        }
        count -= (int64_t)taken;
        items += count > 0 ? taken * stride : 0;
    }
    return true;
}

bool column_writer_append(ColumnWriter *writer, ColumnId id, const void *items, int64_t count,
                          Error *error) {
    Stream *stream = &writer->streams[id];
    return append(writer, stream, items, column_item_size(&stream->column), count, error);
}

bool column_writer_append_targets(ColumnWriter *writer, const void *packed, int64_t count,
                                  Error *error) {
    bool ok = true;
    for (ColumnId id = 0; ok && count > 0 && id < COLUMN_COUNT; id++) {
        Stream *stream = &writer->streams[id];
        if (stream->column.present && stream->column.axis == PER_TARGET) {
            ok = append(writer, stream, (const char *)packed + stream->column.packed_offset,
                        writer->packed_size, count, error);
        }
    }
    return ok;
}

static bool seal_last(ColumnWriter *writer, Stream *stream, Error *error) {
    if (stream->length < stream->chunk_items) {
        stream->chunk_items = stream->length;
        stream->is_one_chunk = true;
    }
    return stream->open_chunk.size == 0 || seal(writer, stream, error);
}

bool column_writer_finish(ColumnWriter *writer, Error *error) {
    bool ok = true;
    for (ColumnId id = 0; ok && id < COLUMN_COUNT; id++) {
        ok = writer->streams[id].length == 0 || seal_last(writer, &writer->streams[id], error);
    }
    while (ok && writer->filling.count + writer->compressing.count + writer->writing.count > 0) {
        ok = next_round(writer, error);
    }
    for (ColumnId id = 0; ok && id < COLUMN_COUNT; id++) {
        Stream *stream = &writer->streams[id];
        if (stream->column.present && stream->length == 0) {
            hdf5_enter();
            ok = hdf5_leave(writer->file, create_dataset(writer->file->id, stream), error);
        }
    }
    return ok;
}
