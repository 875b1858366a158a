#include <cstdio>

#include "group_reader.h"

struct TableFile {
    TableSource source = {};
    std::unique_ptr<GroupReader> groups;
    std::vector<Column> columns; /* of the batches; empty until the first */
    std::shared_ptr<arrow::RecordBatch> batch;
    int64_t batch_start = 0, batch_end = 0; /* rows of the group */
    std::string json;
};

namespace {

/* No exception may reach the program, which is C. */
template <typename Work> bool guard(Error *error, Work work) {
    try {
        work();
        return true;
    } catch (const std::exception &failure) {
        *error = {};
        snprintf(error->message, sizeof error->message, "%s", failure.what());
        return false;
    }
}

TableFile *open_table(const TableSource *source, int64_t *group_count, Error *error) {
    std::unique_ptr<TableFile> file;
    bool ok = guard(error, [&] {
        file = std::make_unique<TableFile>();
        file->source = *source;
        file->groups = source->format == TABLE_PARQUET ? parquet_reader_open(file->source)
                                                       : ipc_reader_open(file->source);
        *group_count = file->groups->group_count();
    });
    return ok ? file.release() : nullptr;
}

void close_table(TableFile *file) {
    delete file;
}

bool enter_group(TableFile *file, int64_t group, GroupSize *size, Error *error) {
    file->batch.reset();
    file->batch_start = file->batch_end = 0;
    return guard(error, [&] { *size = file->groups->enter(group); });
}

bool hash_group(TableFile *file, uint64_t *hash, Error *error) {
    return guard(error, [&] { *hash = file->groups->hash(); });
}

void take_next_batch(TableFile &file) {
    file.batch.reset();
    file.batch = file.groups->next_batch();
    if (!file.batch) {
        throw std::runtime_error("a row group has fewer rows than the footer says");
    }
    check(file.batch->Validate());
    if (file.columns.empty()) {
        file.columns = columns_plan(*file.batch->schema(), file.source);
    }
    file.batch_start = file.batch_end;
    file.batch_end += file.batch->num_rows();
    file.source.beat();
}

bool read_row(TableFile *file, int64_t row, size_t most_bytes, Text *json, Error *error) {
    return guard(error, [&] {
        while (row >= file->batch_end) {
            take_next_batch(*file);
        }
        row_write_json(file->columns, *file->batch, row - file->batch_start, most_bytes,
                       file->json);
        file->groups->note_progress(std::ssize(file->json));
        *json = {file->json.data(), file->json.size()};
    });
}

} // namespace

extern "C" __attribute__((visibility("default"))) const ArrowModule ARROW_MODULE_SYMBOL = {
    open_table, close_table, enter_group, hash_group, read_row};
