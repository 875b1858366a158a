/* What the module needs of each format. Failures are exceptions, which module.cpp catches. */
#ifndef LLMBATCH_INPUT_ARROW_GROUP_READER_H
#define LLMBATCH_INPUT_ARROW_GROUP_READER_H

#include <memory>
#include <stdexcept>

#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/result.h>

#include "columns.h"

class GroupReader {
  public:
    virtual ~GroupReader() = default;
    virtual int64_t group_count() const = 0;
    virtual GroupSize enter(int64_t group) = 0;
    virtual uint64_t hash() = 0;
    /* The group's next rows, or null after the last. */
    virtual std::shared_ptr<arrow::RecordBatch> next_batch() = 0;
    /* Says that about so many more bytes of the rows have been used. */
    virtual void note_progress(int64_t /* bytes */) {
    }
};

/* The source must outlive the reader. */
std::unique_ptr<GroupReader> parquet_reader_open(const TableSource &source);
std::unique_ptr<GroupReader> ipc_reader_open(const TableSource &source);

/* Stored bytes are hashed in pieces of this size, so it is part of every job's identity. */
constexpr int64_t hashed_piece_bytes = MIB;

struct Hash {
    const TableSource &source;
    uint64_t value = 0;

    void add(std::string_view bytes) {
        value = source.hash_more(value, {bytes.data(), bytes.size()});
    }
    void add(int64_t number) {
        add({reinterpret_cast<const char *>(&number), sizeof number});
    }
};

inline void check(const arrow::Status &status) {
    if (!status.ok()) {
        throw std::runtime_error(status.ToStringWithoutContextLines());
    }
}

template <typename Value> Value take(arrow::Result<Value> result) {
    check(result.status());
    return std::move(result).ValueUnsafe();
}

#endif
