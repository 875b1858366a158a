/* Arrow's file and stream formats. The file is mapped, so that a batch of any size is used in
 * place, and the columns and batches that are passed over are not read. */
#include <map>
#include <sys/mman.h>

#include <arrow/array/data.h>
#include <arrow/io/memory.h>
#include <arrow/ipc/message.h>
#include <arrow/ipc/reader.h>

#include "group_reader.h"

namespace {

using arrow::ArrayData;
namespace ipc = arrow::ipc;

constexpr int64_t most_resident_bytes = 16 * MIB;
constexpr std::string_view magic = "ARROW1";
constexpr std::string_view end_mark("\xff\xff\xff\xff\0\0\0\0", 8);
constexpr size_t most_padding = 128;

class Mapping final : public arrow::Buffer {
  public:
    explicit Mapping(const TableSource &source) : arrow::Buffer(map(source), source.size) {
    }
    ~Mapping() override {
        (void)munmap(const_cast<uint8_t *>(data()), static_cast<size_t>(size()));
    }
    /* They come back when they are touched. */
    void release_pages() {
        (void)madvise(const_cast<uint8_t *>(data()), static_cast<size_t>(size()), MADV_DONTNEED);
    }

  private:
    static const uint8_t *map(const TableSource &source) {
        void *start = mmap(nullptr, static_cast<size_t>(source.size), PROT_READ, MAP_SHARED,
                           source.descriptor, 0);
        if (start == MAP_FAILED) {
            throw std::system_error(errno, std::generic_category(), "it cannot be mapped");
        }
        return static_cast<const uint8_t *>(start);
    }
};

/* Passes over record batches undecoded, but over no dictionary, which later batches may need. */
class SkippingMessages final : public ipc::MessageReader {
  public:
    SkippingMessages(const std::shared_ptr<Mapping> &mapped, int64_t &skipped, void (*on_skip)())
        : mapping(mapped), bytes(mapped), batches_to_skip(skipped), beat(on_skip) {
    }
    arrow::Result<std::unique_ptr<ipc::Message>> ReadNextMessage() override {
        for (;; batches_to_skip--) {
            auto message = take(ipc::ReadMessage(&bytes, arrow::system_memory_pool()));
            if (batches_to_skip == 0 || !message ||
                message->type() != ipc::MessageType::RECORD_BATCH) {
                return message;
            }
            mapping->release_pages();
            beat();
        }
    }

  private:
    std::shared_ptr<Mapping> mapping;
    arrow::io::BufferReader bytes;
    int64_t &batches_to_skip;
    void (*beat)();
};

/* Without a dictionary's values, which all batches may share. */
int64_t stored_bytes(const Column &column, const ArrayData &array) {
    if (column.is_left_out) {
        return 0;
    }
    int64_t bytes = 0;
    for (const auto &buffer : array.buffers) {
        bytes += buffer ? buffer->size() : 0;
    }
    for (size_t i = 0; i < array.child_data.size(); i++) {
        bytes += stored_bytes(column.children[i], *array.child_data[i]);
    }
    return bytes;
}

/* What tells two types of one kind apart, where that changes their JSON. */
int64_t parameter_of(const arrow::DataType &type) {
    if (type.id() == arrow::Type::TIMESTAMP) {
        const auto &stamp = static_cast<const arrow::TimestampType &>(type);
        return 2 * stamp.unit() + (stamp.timezone().empty() ? 0 : 1);
    }
    if (arrow::is_time(type.id())) {
        return static_cast<const arrow::TimeType &>(type).unit();
    }
    return arrow::is_decimal(type.id()) ? static_cast<const arrow::DecimalType &>(type).scale() : 0;
}

class IpcReader final : public GroupReader {
  public:
    explicit IpcReader(const TableSource &opened)
        : source(opened), mapping(std::make_shared<Mapping>(opened)) {
        options.memory_pool = arrow::system_memory_pool();
        options.use_threads = false;
        /* Only a reader gives the schema, and it must be told its columns as it opens. */
        std::vector<Column> all = columns_plan(*open_reader(), source);
        std::vector<int> included;
        for (size_t i = 0; i < all.size(); i++) {
            if (!all[i].is_left_out) {
                included.push_back(static_cast<int>(i));
                columns.push_back(all[i]);
            }
        }
        if (included.size() < all.size()) {
            options.included_fields = included;
            open_reader();
        }
        batch_count = file ? count_file() : count_stream();
    }

    int64_t group_count() const override {
        return batch_count;
    }

    GroupSize enter(int64_t group) override {
        batch.reset();
        mapping->release_pages();
        batch = file ? take(file->ReadRecordBatch(static_cast<int>(group))) : read_stream(group);
        check(batch->Validate());
        is_batch_given = is_batch_hashed = false;
        GroupSize size = {batch->num_rows(), 0};
        for (size_t i = 0; i < columns.size(); i++) {
            size.bytes += stored_bytes(columns[i], *batch->column_data()[i]);
        }
        return size;
    }

    uint64_t hash() override {
        if (std::exchange(is_batch_hashed, true)) {
            dictionaries.clear();
        }
        Hash hash{source, static_cast<uint64_t>(batch->num_rows())};
        for (size_t i = 0; i < columns.size(); i++) {
            hash_array(hash, columns[i], *batch->column_data()[i]);
        }
        return hash.value;
    }

    std::shared_ptr<arrow::RecordBatch> next_batch() override {
        return std::exchange(is_batch_given, true) ? nullptr : batch;
    }

    void note_progress(int64_t bytes) override {
        resident_bytes += bytes;
        if (resident_bytes > most_resident_bytes) {
            mapping->release_pages();
            resident_bytes = 0;
        }
    }

  private:
    std::shared_ptr<arrow::Schema> open_reader() {
        if (source.format == TABLE_ARROW_FILE) {
            file = take(ipc::RecordBatchFileReader::Open(
                std::make_shared<arrow::io::BufferReader>(mapping), options));
            return file->schema();
        }
        next_in_stream = batches_to_skip = 0;
        stream = take(ipc::RecordBatchStreamReader::Open(
            std::make_unique<SkippingMessages>(mapping, batches_to_skip, source.beat), options));
        return stream->schema();
    }

    struct Messages {
        int64_t batches;
        size_t end; /* before the mark that ends them */
    };

    Messages pass_messages(size_t start) {
        arrow::io::BufferReader bytes(mapping);
        check(bytes.Seek(static_cast<int64_t>(start)));
        Messages passed = {0, start};
        while (auto message = take(ipc::ReadMessage(&bytes, arrow::system_memory_pool()))) {
            passed.batches += message->type() == ipc::MessageType::RECORD_BATCH ? 1 : 0;
            passed.end = static_cast<size_t>(take(bytes.Tell()));
            mapping->release_pages();
            source.beat();
        }
        return passed;
    }

    /* Arrow takes a stream that is cut between two batches for whole, and ignores what follows its
     * end. */
    int64_t count_stream() {
        Messages messages = pass_messages(0);
        std::string_view rest = std::string_view(*mapping).substr(messages.end);
        if (rest != end_mark) {
            throw std::runtime_error(rest.size() <= end_mark.size()
                                         ? "it lacks the mark that its writer puts at the end"
                                         : "more data follows the mark of its end");
        }
        return messages.batches;
    }

    /* After `cat`, the last file's footer may fit the first file's batches. A file is a stream and
     * then a footer, which its size and the magic word follow. */
    int64_t count_file() {
        std::string_view bytes(*mapping);
        uint32_t footer_size = 0;
        size_t footer_end = bytes.size() - magic.size() - sizeof footer_size;
        memcpy(&footer_size, &bytes[footer_end], sizeof footer_size);
        size_t start = bytes.find_first_not_of('\0', magic.size());
        bool has_stream = bytes.substr(start).starts_with(end_mark.substr(0, 4)); /* not Polars' */
        if (has_stream && pass_messages(start).end + most_padding + footer_size < footer_end) {
            throw std::runtime_error("its footer does not follow its batches");
        }
        return file->num_record_batches();
    }

    std::shared_ptr<arrow::RecordBatch> read_stream(int64_t group) {
        if (group < next_in_stream) {
            open_reader();
        }
        batches_to_skip = group - next_in_stream;
        next_in_stream = group + 1;
        auto next = take(stream->Next());
        if (!next) {
            throw std::runtime_error("it has lost a batch since it was opened");
        }
        return next;
    }

    void hash_buffer(Hash &hash, std::string_view bytes) {
        for (size_t done = 0; done < bytes.size(); done += hashed_piece_bytes) {
            std::string_view piece = bytes.substr(done, hashed_piece_bytes);
            hash.add(piece);
            note_progress(std::ssize(piece));
            source.beat();
        }
    }

    uint64_t hash_dictionary(const Column &column, const std::shared_ptr<ArrayData> &values) {
        HashedDictionary &known = dictionaries[&column];
        if (known.values != values) {
            Hash hash{source};
            hash_array(hash, column, *values);
            known = {values, hash.value};
        }
        return known.hash;
    }

    void hash_array(Hash &hash, const Column &column, const ArrayData &array) {
        if (column.is_left_out) {
            return;
        }
        hash.add(column.name);
        hash.add(column.extension);
        hash.add(column.type->id());
        hash.add(parameter_of(*column.type));
        for (size_t i = array.MayHaveNulls() ? 0 : 1; i < array.buffers.size(); i++) {
            if (array.buffers[i]) {
                hash_buffer(hash, std::string_view(*array.buffers[i]));
            }
        }
        for (size_t i = 0; i < array.child_data.size(); i++) {
            hash_array(hash, column.children[i], *array.child_data[i]);
        }
        if (array.dictionary) {
            hash.add(static_cast<int64_t>(hash_dictionary(column.children[0], array.dictionary)));
        }
    }

    const TableSource &source;
    std::shared_ptr<Mapping> mapping;
    int64_t resident_bytes = 0;
    ipc::IpcReadOptions options;
    std::vector<Column> columns; /* those that are read */
    int64_t batch_count = 0;

    std::shared_ptr<ipc::RecordBatchFileReader> file; /* null for a stream */
    int64_t next_in_stream = 0, batches_to_skip = 0;
    std::shared_ptr<ipc::RecordBatchStreamReader> stream;

    std::shared_ptr<arrow::RecordBatch> batch;
    bool is_batch_given = false, is_batch_hashed = false;

    /* The latest of each column, which would otherwise be hashed for every batch. */
    struct HashedDictionary {
        std::shared_ptr<ArrayData> values;
        uint64_t hash = 0;
    };
    std::map<const Column *, HashedDictionary> dictionaries;
};

} // namespace

std::unique_ptr<GroupReader> ipc_reader_open(const TableSource &source) {
    return std::make_unique<IpcReader>(source);
}
